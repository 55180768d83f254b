"""Calls a function that is a TARGET, with the keywords of `--set`."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import pydantic

from aiodag import mistakes
from aiodag_server.errors import UsageError


def call_with(function: Callable[..., Any], settings: Sequence[str]) -> Any:
    name, signature = getattr(function, "__name__", "the TARGET"), inspect.signature(function)
    named = {
        key: each
        for key, each in signature.parameters.items()
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
    }
    rest = next((each for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD), None)
    keywords: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise UsageError(f"--set takes key=value, not {setting!r}")
        if (parameter := named.get(key := key.strip()) or named.get(key.replace("-", "_")) or rest) is None:
            close = mistakes.guess(key, named)
            raise UsageError(
                f"--set {key}: {name} does not take that{close}. It takes {', '.join(named) or 'no keywords'}"
            )
        keywords[key if parameter is rest else parameter.name] = _convert(function, parameter, key, text)
    if missing := [key for key, each in named.items() if each.default is each.empty and key not in keywords]:
        raise UsageError(f"{name} needs {' '.join(f'--set {key}=...' for key in missing)}")
    return function(**keywords)


def _convert(function: Callable[..., Any], parameter: inspect.Parameter, key: str, text: str) -> Any:
    """The text is tried as it is, and then as JSON. A parameter without an annotation has its default's type."""
    if parameter.annotation is not parameter.empty:
        annotation = typing.get_type_hints(function, include_extras=True)[parameter.name]
    else:
        annotation = type(parameter.default) if type(parameter.default) in (bool, int, float) else str
    try:
        adapter = pydantic.TypeAdapter(annotation)
        try:
            return adapter.validate_python(text)
        except pydantic.ValidationError as error:
            try:
                return adapter.validate_json(text)
            except pydantic.ValidationError as second:
                cause = (error if second.errors()[0]["type"] == "json_invalid" else second).errors()[0]["msg"]
                raise UsageError(f"--set {key}={text}: {cause}") from None
    except pydantic.PydanticUserError:
        raise UsageError(f"--set {key}: text cannot be converted to its type, {annotation}") from None
