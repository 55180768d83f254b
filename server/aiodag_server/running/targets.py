"""Loads what the command line names: a TARGET, which is `module:name` or `file.py:name`, and models."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from aiodag import mistakes
from aiodag_server.errors import UsageError
from aiodag_server.running.output import say

_UNSET = {"replicas": 1, "ranks": 1, "device": "auto"}


class Loaded(NamedTuple):
    graphs: dict[str, Any]
    aliases: dict[str, str]
    """It gives the graph that each model's name stands for."""
    app: Any = None
    """If the TARGET is an app, there are no graphs."""


@dataclass
class Target:
    name: str | None
    keywords: Sequence[str] = ()
    """These are the values of `--set`."""
    models: Sequence[str] = ()
    stages: int = 1
    dtype: str = "auto"
    kv_cache_tokens: int | None = None
    launcher: str = "auto"
    model_flags: Mapping[str, Any] = field(default_factory=dict)
    """These are the further keywords of `load_models`."""
    folder: str = field(default_factory=os.getcwd)

    def __post_init__(self) -> None:
        self._models: Loaded | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": None}

    @property
    def home(self) -> tuple[str, str]:
        """Gives the folder that it is imported from, and its top package."""
        source = (self.name or "").rpartition(":")[0]
        if source.endswith(".py"):
            return os.path.dirname(os.path.abspath(Path(self.folder, source))), Path(source).stem
        return self.folder, source.partition(".")[0]

    def modules(self) -> dict[str, ModuleType]:
        """Gives the modules that a reload imports again."""
        from aiodag_server.running.reimporting import user_modules

        return user_modules(*self.home) if self.name else {}

    def load(self) -> Loaded:
        """The models are fetched only the first time."""
        if self.name is None and not self.models:
            raise UsageError("give a TARGET, such as app.py:graph, or --model NAME")
        if self.name is None and self.keywords:
            raise UsageError("--set needs a TARGET that is a function")
        if not self.models and (
            given := [name for name, value in self.model_flags.items() if value != _UNSET.get(name)]
        ):
            raise UsageError(f"--{given[0]} is for --model. A TARGET's actors take it from their own options")
        own = Loaded({}, {}) if self.name is None else self._load_target(self.name)
        if not self.models:
            return own
        if own.app is not None:
            raise UsageError("--model does not combine with an app as the TARGET, which has routes of its own")
        self._models = self._models or self._load_models()
        for name in self._models.graphs.keys() & own.graphs.keys():
            raise UsageError(f"--model serves `{name}`, and the TARGET has a graph of that name")
        return Loaded(own.graphs | self._models.graphs, self._models.aliases)

    def warn_of_unused_flags(self) -> None:
        """Call it after `load`, which finds out whether any model is a language model."""
        if self._models is None or "generate" not in self._models.graphs:
            for flag, is_given in (("stages", self.stages != 1), ("kv-cache-tokens", self.kv_cache_tokens is not None)):
                if is_given:
                    say(f"warning: --{flag} is ignored, because no --model is a language model", "WARNING")

    def _load_models(self) -> Loaded:
        try:
            from aiodag_server.models.catalog import load_models
        except ModuleNotFoundError as error:
            raise UsageError(f"--model needs the `hf` extra, as in pip install '.[hf]' ({error})") from None
        say(f"Fetching {', '.join(self.models)}")
        options = (self.stages, self.dtype, self.kv_cache_tokens, self.launcher)
        loaded = Loaded(*load_models(self.models, *options, **self.model_flags))
        if len(self.models) > 1:
            say(", ".join(f"`{loaded.aliases[model]}` is {model}" for model in self.models))
        return loaded

    def _load_target(self, target: str) -> Loaded:
        source, _, name = target.rpartition(":")
        if not (source and name):
            raise UsageError(f"a TARGET is module:name or file.py:name, not {target!r}")
        module = _import_file(Path(source), self.home[0]) if source.endswith(".py") else _import(source, self.folder)
        if not hasattr(module, name):
            raise UsageError(f"{source} has nothing named {name!r}{mistakes.candidates(name, _targets_in(module))}")
        found = getattr(module, name)
        if inspect.iscoroutinefunction(found) or inspect.isasyncgenfunction(found):
            raise UsageError(f"{name} is an async function: make it a flow, with @aiodag.flow")
        if inspect.isroutine(found) or isinstance(found, functools.partial):
            from aiodag_server.running.keywords import call_with

            found = call_with(found, self.keywords)
        elif self.keywords:
            raise UsageError(
                f"--set {self.keywords[0].partition('=')[0]}: {name} is not a function, so it takes no keywords"
            )
        if _is_app(found):
            return Loaded({}, {}, found)
        return Loaded(dict(found) if isinstance(found, Mapping) else {name: found}, {})


def _targets_in(module: ModuleType) -> list[str]:
    """Gives the names of its graphs, flows and apps, of dicts of those, and of its own plain functions."""

    def is_graph(thing: object) -> bool:
        kinds = ("CallNode", "Whole", "MultiOutputNode", "Flow", "Dag")
        return type(thing).__module__.startswith("aiodag.") and type(thing).__name__ in kinds

    def is_target(thing: object) -> bool:
        if inspect.isfunction(thing):
            return thing.__module__ == module.__name__ and not inspect.iscoroutinefunction(thing)
        return any(map(is_graph, thing.values())) if type(thing) is dict else is_graph(thing) or _is_app(thing)

    return [name for name, each in vars(module).items() if not name.startswith("_") and is_target(each)]


def _is_app(thing: object) -> bool:
    return (module := sys.modules.get("starlette.applications")) is not None and isinstance(thing, module.Starlette)


def _import_file(path: Path, folder: str) -> ModuleType:
    """Import it by its own name, because that is how the actors' processes will import it."""
    if not (file := Path(folder, path.name)).is_file():
        others = [str(path.with_name(each.name)) for each in sorted(Path(folder).glob("*.py"))]
        raise UsageError(f"there is no file {path}{mistakes.candidates(str(path), others)}")
    module = None if "." in path.stem else _import(path.stem, folder)
    if module is None or not file.samefile(getattr(module, "__file__", None) or folder):
        raise UsageError(f"{path} cannot be imported as {path.stem!r}, which means another module: rename it")
    return module


def _import(name: str, folder: str) -> ModuleType:
    if name.startswith("."):
        raise UsageError(f"{name!r} is neither a module's name nor a .py file")
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is one of the module's own imports, and the traceback shows which.
        others = mistakes.candidates(name, sorted(each.stem for each in Path(folder).glob("*.py")))
        raise UsageError(f"there is no module {name!r} in {folder} or among the installed packages{others}") from None
