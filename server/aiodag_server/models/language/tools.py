"""Says how a model is told of tools, and how it writes a call. Its chat template shows both, if it has tools."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiodag
from aiodag_server.models.language.grammars import json_rule

Function = dict[str, Any]
Render = Callable[[list[dict[str, Any]], list[Any]], str | None]
"""It applies the chat template to messages and tools, and gives None if the template refuses them."""

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema", "additionalProperties"}
_MOST_UNORDERED = 64
"""llguidance can keep track of this many properties."""
_WITH_TYPE = '{"type": "function", '
_PROBE, _PROBE_ID, _PROBE_ARGUMENTS = "probe_function", "probe1234", {"probe_key": "probe_value"}


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, the function's name, `middle`, its arguments as JSON, and `closing`."""

    opening: str = '{"name": "'
    middle: str = '", "arguments": '
    closing: str = "}"
    between: str | None = None
    """It leads from one call's arguments to the next one's name. It is None if there can be only one call."""

    @property
    def marker(self) -> str:
        """Return the word that announces calls, such as `<tool_call>`. It is empty if a call is bare JSON."""
        found = re.match(r"<[^>]*>|\[\w+\]", self.opening)
        return found[0] if found else ""

    def starts(self, names: list[str]) -> list[str]:
        """Return the texts that show that a call has begun."""
        openings = (self.opening, self.opening.replace("{", _WITH_TYPE, 1))
        return [self.marker] if self.marker else [each + name + self.middle for each in openings for name in names]

    def in_its_own_words(self, start: str) -> str:
        """A model may begin a bare call as the tool's description begins, with its type."""
        return "{" + start.removeprefix(_WITH_TYPE) if start.startswith(_WITH_TYPE) else start

    def grammar(self, literal: Callable[[str], str], functions: list[Function], allows_several: bool) -> str:
        """Return the rule `calls`, and those that it needs."""

        def call(lead: str) -> str:
            options = (
                f"{literal(lead + each['name'] + self.middle)} arguments{at}" for at, each in enumerate(functions)
            )
            return f"({' | '.join(options)})"

        more = f"{call(self.between)}*" if self.between and allows_several else ""
        rules = [_arguments_rule(f"arguments{at}", each.get("parameters") or {}) for at, each in enumerate(functions)]
        return "\n".join([f"calls: {call(self.opening)} {more} {literal(self.closing)}", *rules])

    def parse(self, text: str, names: list[str]) -> list[tuple[str, str]]:
        """Return each call's name and arguments. The last one's are cut short if the text is."""
        calls, lead = [], self.opening
        while name := next((each for each in names if text.startswith(lead + each + self.middle)), None):
            text = text[len(lead + name + self.middle) :]
            try:
                end = json.JSONDecoder().raw_decode(text)[1]
            except (ValueError, RecursionError):
                end = len(text)
            calls.append((name, text[:end]))
            text, lead = text[end:], self.between or self.opening
        return calls


def _arguments_rule(rule: str, parameters: dict[str, Any]) -> str:
    """A function takes only the parameters that it names, and takes them in any order.

    llguidance holds JSON to the order of its schema. A model that began with a later property could not go back.
    """
    schema: dict[str, Any] = {"type": "object", "properties": {}} | parameters
    if not _is_plain_object(schema):
        return f"{rule}: {json_rule(schema)}"
    named, required = schema["properties"], set(schema.get("required", ()))
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    # The rule `_rest` has a bit for each property that has been written. The required ones come first.
    names = sorted(named, key=lambda name: name not in required)
    first = [f"{rule}_{bit} {rule}_rest::{1 << bit:#x}" for bit in range(len(names))] + ['""'] * (not required)
    rest = [f'", " {rule}_{bit} {rule}_rest::set_bit({bit}) %if bit_clear({bit})' for bit in range(len(names))]
    rest.append(f'"" %if is_ones([0:{len(required)}])' if required else '""')
    rules = [f'{rule}: "{{" ({" | ".join(first)}) "}}"'] + [f"{rule}_rest::_: {' | '.join(rest)}"] * bool(names)
    for bit, name in enumerate(names):
        rules.append(f'{rule}_{bit}: {_as_json(_as_json(name))} ": " {json_rule(named[name] | shared)}')
    return "\n".join(rules)


def _is_plain_object(schema: dict[str, Any]) -> bool:
    """Say whether each of its properties can be enforced by itself."""
    named, required = schema["properties"], schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and schema["type"] == "object"
        and schema.get("additionalProperties", False) is False
        and isinstance(named, dict)
        and len(named) <= _MOST_UNORDERED
        and all(isinstance(each, dict) and "$defs" not in each for each in named.values())
        and isinstance(required, list)
        and all(isinstance(each, str) and each in named for each in required)
        and not re.search(r'"\$ref": "(?!#/\$defs/)', json.dumps(schema))
    )


def read_tools(tools: list[dict[str, Any]] | None, choice: Any) -> tuple[list[Function], bool]:
    """Return the functions that may be called, and whether one must be."""
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools or ()):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if _NAME.fullmatch(name):
                if not isinstance(function.get("parameters"), dict | None):
                    raise aiodag.InvalidInputError(f"tools[{index}].function.parameters: it must be a JSON Schema")
                if functions.setdefault(name, dict(function)) != function:
                    raise aiodag.InvalidInputError(f"tools[{index}].function.name: an earlier tool is named {name} too")
            case _:
                raise aiodag.InvalidInputError(
                    f'tools[{index}]: it must be {{"type": "function", "function": {{"name": ...}}}}, '
                    "with a name of up to 128 letters, digits and the signs _-.:"
                )
    match choice:
        case "none":
            return [], False
        case None | "auto":
            return list(functions.values()), False
        case "required" if functions:
            return list(functions.values()), True
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return [functions[name]], True
    raise aiodag.InvalidInputError(
        "tool_choice: it must be none, auto, or, together with tools, required or one of their functions"
    )


def shows_tools(render: Render) -> bool:
    return _PROBE in (render([{"role": "user", "content": "Hello"}], [_probe_tool()]) or "")


def find_format(render: Render, ends: list[str]) -> CallFormat | None:
    """Have the template write calls, and see what it puts around them. `ends` are the texts of the end tokens."""

    def answered(**fields: Any) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ""} | fields]
        return render(messages, [_probe_tool()]) or ""

    before, _, after = answered(content="\N{SECTION SIGN}").rpartition("\N{SECTION SIGN}")

    def parts(count: int) -> list[str]:
        call = {"id": _PROBE_ID, "type": "function", "function": {"name": _PROBE, "arguments": _PROBE_ARGUMENTS}}
        # A template writes the id that the server gave a call. The model does not.
        text = answered(tool_calls=[call] * count).replace(f', "id": "{_PROBE_ID}"', "")
        shared = next((at for at, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before))
        text = text[shared:].removesuffix(after)
        for end in filter(None, ends):
            text = text.partition(end)[0]
        return re.split(f"{_PROBE}|{re.escape(json.dumps(_PROBE_ARGUMENTS))}", text.strip())

    if len(one := parts(1)) != 3 or not (one[0] and one[1]):
        return None
    return CallFormat(one[0], one[1], one[2], two[2] if len(two := parts(2)) == 5 else None)


def _probe_tool() -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    return {"type": "function", "function": {"name": _PROBE, "description": "A function.", "parameters": parameters}}


def with_parsed_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Clients send the arguments of earlier calls as text, and templates take them as objects."""
    parsed = []
    for index, message in enumerate(messages):
        calls = []
        for call in message.get("tool_calls") or ():
            match call:
                case {"function": {"name": str(), "arguments": arguments} as function}:
                    calls.append(call | {"function": dict(function) | {"arguments": _from_json(arguments)}})
                case _:
                    raise aiodag.InvalidInputError(f"messages[{index}].tool_calls: each needs a name and arguments")
        # Some templates look only for the key.
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        parsed.append(others | {"tool_calls": calls, "content": message.get("content") or ""} if calls else others)
    return parsed


def _from_json(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments  # The model wrote them so, or was cut short.


def in_plain_words(messages: list[dict[str, Any]], functions: list[Function]) -> list[dict[str, Any]]:
    """Write the functions and the earlier calls into the messages, for a template that would leave them out."""
    plain = []
    for message in messages:
        calls = [each["function"] for each in message.get("tool_calls") or ()]
        lines = [_as_json({"name": each["name"], "arguments": each["arguments"]}) for each in calls]
        plain.append(message | {"content": "\n".join([message["content"], *lines]).strip()} if calls else message)
    if not (functions and plain):
        return plain
    asked = 'Call one of these functions. Answer with JSON, as {"name": ..., "arguments": ...}.'
    text = "\n".join([asked, *map(_as_json, functions)])
    return [plain[0] | {"content": f"{text}\n\n{plain[0]['content']}"}, *plain[1:]]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
