"""Writes the reference from the docstrings, the commands and the routes. `make reference` runs it.

It reads the library's source and does not import the models, so it needs no torch.
"""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import griffe
import typer
from fastapi import FastAPI

import aiodag
import aiodag_server
from aiodag_loadtest import cli as load_tester
from aiodag_server import cli, console
from aiodag_server.http import docs

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference"
_HEADER = "<!-- `make reference` writes this page. Edit the source that it comes from. -->"
_LONGEST_SIGNATURE = 100

_ACTORS, _NODES = "aiodag.graph.actors", "aiodag.graph.nodes"
_STATS, _MODELS = "aiodag.driver.controllers.stats", "aiodag_server.models"


def _exported(module: str, names: str) -> dict[str, str]:
    return {f"{module}.{name}": f"{module}.{name}" for name in names.split()}


def _members(title: str, path: str, names: str) -> dict[str, str]:
    return {f"{title}.{name}": f"{path}.{name}" for name in names.split()}


_COLLECTIVES = {f"collective.{name}": f"aiodag.collective.{name}" for name in aiodag.collective.__all__}
_DAG = "execute submit stream sequence call scale update stats metrics record on_release close"
_DAG += " is_open is_full plan options"
_ERRORS = (
    "AiodagError GraphError InvalidInputError NodeError OverloadedError ActorDiedError CollectiveError ClosedError"
)

PYTHON: dict[str, tuple[str, dict[str, dict[str, str]]]] = {
    "library.md": (
        "The library",
        {
            "Actors": _exported("aiodag", "actor")
            | {"ActorOptions": f"{_ACTORS}.ActorOptions"}
            | _members("Class", f"{_ACTORS}.ActorClass", "options bind")
            | _exported("aiodag", "batch Autoscale attach barrier"),
            "Graphs": _exported("aiodag", "InputNode")
            | {"actor.method.bind": f"{_ACTORS}.Method.bind", "node[key]": f"{_NODES}.Node.__getitem__"}
            | _members("node", f"{_NODES}.CallNode", "after spread with_type_hint")
            | _exported("aiodag", "MultiOutputNode whole streamed SKIP either State TorchTensorType"),
            "Flows": _exported("aiodag", "flow") | {"Calling a flow": "aiodag.graph.flows.Flow.__call__"},
            "Running": _exported("aiodag", "compile Dag")
            | _members("Dag", "aiodag.Dag", _DAG)
            | _exported("aiodag", "Stream")
            | _members("Stream", "aiodag.Stream", "read_ready aclose")
            | {"Sequence": "aiodag.driver.api.sequences.Sequence"}
            | _members("Sequence", "aiodag.driver.api.sequences.Sequence", "execute stream")
            | _exported("aiodag", "priority request_id"),
            "Plans and figures": _exported("aiodag", "plan Plan")
            | _members("Plan", "aiodag.Plan", "mermaid diagram")
            | {name: f"{_STATS}.{name}" for name in ("Stats", "NodeStats", "ActorStats", "EdgeStats")}
            | {"Waiting": "aiodag.observability.waiting.Waiting"},
            "Collectives": _exported("aiodag", "collective") | _COLLECTIVES | _exported("aiodag", "ReduceOp"),
            "Errors": _exported("aiodag", _ERRORS) | _members("AiodagError", "aiodag.AiodagError", "started"),
        },
    ),
    "client.md": (
        "The clients",
        {
            f"aiodag.client.{name}": {name: f"aiodag.client.{name}"}
            | _members(name, f"aiodag.client.{name}", "execute stream close")
            for name in ("Client", "SyncClient")
        },
    ),
    "server.md": (
        "The server in your own app",
        {"aiodag_server": {name: f"aiodag_server.app.{name}" for name in ("create_app", "router", "respond")}},
    ),
    "models.md": (
        "Model actors",
        {
            "Language models": {"LanguageModel": f"{_MODELS}.generation.LanguageModel"}
            | _members("LanguageModel", f"{_MODELS}.generation.LanguageModel", "options")
            | _members("actor", f"{_MODELS}.language.engine.Engine", "generate chat complete stats"),
            "Other models": {
                "Embedder.bind": f"{_MODELS}.encoding.EmbedderClass.bind",
                "Reranker.bind": f"{_MODELS}.encoding.RerankerClass.bind",
                "Pipeline.bind": f"{_MODELS}.predicting.PipelineClass.bind",
                "Model.options": f"{_MODELS}.declaring.ModelClass.options",
                "embedding_flow": f"{_MODELS}.encoding.embedding_flow",
                "reranking_flow": f"{_MODELS}.encoding.reranking_flow",
            },
        },
    ),
}
"""Each page has a title and sections. A section gives each entry's heading, and the path of what it describes."""
_NOT_CONSTRUCTED = {"Dag", "Stream", "Sequence", "Plan"}
"""Users are given objects of these classes, and never call them."""


class UndescribedError(Exception):
    """Something public has no description."""


@functools.cache
def _packages() -> Any:
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "server"], allow_inspection=False)
    loader.load("aiodag"), loader.load("aiodag_server")
    return loader.modules_collection


def _find(path: str) -> Any:
    found = _packages()[path]
    return found.final_target if found.is_alias else found


def _text(thing: Any) -> str:
    if thing.docstring is None:
        raise UndescribedError(f"{thing.path} has no docstring")
    return str(thing.docstring.value)


def _item(name: str, text: str) -> str:
    return f"- `{name}`: " + re.sub(r"\n(?=.)", "\n  ", text)


def _parameters(function: Any) -> dict[str, Any]:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    named = [each for each in function.parameters if each.name != "self" and not each.name.startswith("_")]
    return {stars.get(each.kind, "") + each.name: each for each in named}


def _signature(name: str, function: Any) -> str:
    shown: list[str] = []
    for label, each in _parameters(function).items():
        if each.kind is griffe.ParameterKind.keyword_only and not any(word.startswith("*") for word in shown):
            shown.append("*")
        shown.append(label if each.default is None or label != each.name else f"{label}={each.default}")
    start = f"{'await ' * _is_coroutine(function)}{name}("
    if len(line := f"{start}{', '.join(shown)})") > _LONGEST_SIGNATURE:
        line = start + "".join(f"\n    {each}," for each in shown) + "\n)"
    return f"```py\n{line}\n```"


def _is_coroutine(function: Any) -> bool:
    return "async" in function.labels and not re.match("Async(Iterator|Generator)", str(function.returns))


def _docstring(thing: Any, parameters: list[str]) -> Iterator[str]:
    described, whole = [], _text(thing)
    for section in thing.docstring.parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            described = [each.name for each in section.value]
            yield "\n".join(["Parameters:\n", *(_item(each.name, each.description) for each in section.value)])
        elif section.kind is griffe.DocstringSectionKind.raises:
            yield "\n".join(["Raises:\n", *(_item(each.annotation, each.description) for each in section.value)])
        else:
            yield section.value
    if described != parameters and "The parameters mean what they do in" not in " ".join(whole.split()):
        raise UndescribedError(f"{thing.path} takes {parameters}, but describes {described}")


def _entry(heading: str, path: str) -> Iterator[str]:
    thing, name = _find(path), heading.replace("Calling a flow", "my_flow")
    yield f"### {heading}"
    if heading in _COLLECTIVES:
        yield _signature(f"{name}.bind", _find(f"aiodag.collective.{thing.value.function}.bind"))
    if thing.is_class and thing.name not in _NOT_CONSTRUCTED and "dataclass" in thing.labels:
        if heading.startswith("aiodag."):
            yield _signature(name, thing.members["__init__"])
        yield _text(thing)
        fields = [each for each in thing.attributes.values() if "property" not in each.labels]
        yield "\n".join(_item(f"{f.name}={f.value}" if f.value else f.name, _text(f)) for f in fields)
        return
    function = thing if thing.is_function else None
    if thing.is_class and thing.name not in _NOT_CONSTRUCTED:
        function = thing.members.get("__init__")
    if heading == "actor.stats":
        yield "```py\nawait dag.call(actor.stats)\n```"
    elif function is not None and heading != "node[key]":
        yield _signature(f"{name}.bind" if re.fullmatch(r"actor\.\w+", name) else name, function)
    yield from _docstring(thing, list(_parameters(function)) if function else [])


def _settings() -> Iterator[str]:
    settings, flags = _find("aiodag_server.settings.Settings"), {each.name: each for each in _command("serve").params}
    yield f"### Settings\n\n{_text(settings)}"
    rows = ["| keyword | default | meaning |", "|---|---|---|"]
    for name in settings.attributes:
        flag = flags.get(name) or flags[name.removesuffix("s")]
        meaning = flag.help.replace("Repeat it for more.", "Give a list of them.")
        rows.append(f"| `{name}` | {_default(flag).replace('on', 'True')} | {meaning} |")
    yield "\n".join(rows)


def _python_page(file: str) -> Iterator[str]:
    title, sections = PYTHON[file]
    yield f"# {title}"
    if len(sections) > 2:
        yield " · ".join(f"[{each}](#{each.lower().replace(' ', '-')})" for each in sections)
    for section, entries in sections.items():
        yield f"## {section}"
        for heading, path in entries.items():
            yield from _entry(heading, path)
    if file == "server.md":
        yield from _settings()


def _command(name: str) -> Any:
    group: Any = typer.main.get_command(cli.app)
    return group.commands[name] if name else group


def _default(flag: Any) -> str:
    value = flag.show_default if isinstance(getattr(flag, "show_default", None), str) else flag.default
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int) and value >= 1 << 20 and flag.name.endswith("bytes"):
        return f"{value >> 20:,} MiB"
    if isinstance(value, int) and value >= 10_000:
        return f"{value:,}"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _command_section(name: str, command: Any) -> Iterator[str]:
    yield f"## {name}"
    yield "\n\n".join(" ".join(each.split()) for each in inspect.cleandoc(command.help).split("\n\n"))
    rows = ["| argument or flag | default | variable | meaning |", "|---|---|---|---|"]
    for each in command.params:
        if not each.help:
            raise UndescribedError(f"{name} does not describe {each.name}")
        is_flag = each.param_type_name == "option"
        names = ", ".join(
            f"`{word}`" for word in ([*each.opts, *each.secondary_opts] if is_flag else [each.name.upper()])
        )
        kind = each.type_descriptor.annotation
        choices = [f"`{choice}`" for choice in get_args(kind) if get_origin(kind) is Literal]
        meaning = each.help + (f" Choose {', '.join(choices[:-1])} or {choices[-1]}." if choices else "")
        rows.append(f"| {names} | {_default(each)} | {f'`{each.envvar}`' if each.envvar else ''} | {meaning} |")
    yield "\n".join(rows)


def _commands_page() -> Iterator[str]:
    yield "# Commands"
    yield from _command_section("aiodag", _command(""))
    for name, command in _command("").commands.items():
        yield from _command_section(f"aiodag {name}", command)
    yield from _command_section("aiodag-loadtest", typer.main.get_command(load_tester.app))


def _routes() -> Iterator[tuple[str, str, str]]:
    """Yields each route's method, path and description."""

    @aiodag.flow
    async def example() -> None: ...

    docs.add_routes(pages := FastAPI(docs_url=None, redoc_url=None))
    routes: list[Any] = [*aiodag_server.router({"example": example}, admin_key="key").routes, *pages.routes]
    yield "GET", "/", console.DESCRIPTION
    for route in routes:
        methods = sorted(getattr(route, "methods", {"WebSocket"}) - {"HEAD"})
        is_fallback = (route.path, methods) == ("/graphs/{name}", ["POST"])
        if hasattr(route, "endpoint") and methods and not is_fallback:
            text = getattr(route, "description", None) or inspect.getdoc(route.endpoint)
            text = "Gives the OpenAPI document." if route.path == pages.openapi_url else text
            if not text:
                raise UndescribedError(f"{methods[0]} {route.path} has no description")
            yield methods[0], route.path.replace("example", "{name}").replace(":path", ""), " ".join(text.split())


def _routes_page() -> Iterator[str]:
    sections = {
        "Graphs": "/graphs",
        "The OpenAI API": "/v1/|/v2/rerank",
        "The Open Inference Protocol": "/v2",
        "The service": "/",
    }
    yield "# Routes"
    yield (
        "Every `GET` route also answers `HEAD`. The requests and replies are described under [HTTP](http.md), "
        "[the OpenAI API](openai.md) and [the Open Inference Protocol](inference-protocol.md)."
    )
    left = list(_routes())
    for title, prefix in sections.items():
        own, left = (
            [each for each in left if re.match(prefix, each[1])],
            [e for e in left if not re.match(prefix, e[1])],
        )
        yield f"## {title}"
        yield "\n".join(["| route | what it does |", "|---|---|", *(f"| `{m} {p}` | {text} |" for m, p, text in own)])


def pages() -> dict[Path, str]:
    blocks = {file: _python_page(file) for file in PYTHON} | {
        "commands.md": _commands_page(),
        "routes.md": _routes_page(),
    }
    return {FOLDER / file: "\n\n".join([_HEADER, *each]) + "\n" for file, each in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
