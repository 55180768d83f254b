"""Infers the type of a graph's result from the return annotations of the methods that make its parts."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from aiodag.graph.choices import ChoiceMethod
from aiodag.graph.functions import item_annotation
from aiodag.graph.nodes import CallNode, MultiOutputNode, Whole, is_container


def annotation_of(output: Any) -> Any:
    """Gives the output's type or, for a stream, an item's. It is `Any` where it is not known."""
    if isinstance(output, MultiOutputNode):
        return annotation_of(output.outputs)
    if isinstance(output, Whole):
        return list[annotation_of(output.node)]  # type: ignore[misc]
    if isinstance(output, CallNode):
        annotation = _returned_by(output)
        for key in output._path:
            annotation = _part(annotation, key)
        return annotation
    return _container(output) if is_container(output) else Any


def _returned_by(node: CallNode) -> Any:
    method = node._source.method
    if isinstance(method, ChoiceMethod):
        options = [annotation_of(each) if isinstance(each, CallNode) else type(each) for each in node._source.args]
        return _either(options)
    annotation = method.annotation(method.signature.return_annotation)
    return item_annotation(annotation) if method.kind.yields else annotation


def _either(options: list[Any]) -> Any:
    return Any if Any in options else typing.Union[tuple(options)]  # noqa: UP007


def _part(annotation: Any, key: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if not isinstance(key, int | str):
        return Any
    if origin is typing.Annotated:
        return _part(arguments[0], key)
    if origin in (typing.Union, types.UnionType):
        return _either([_part(each, key) for each in arguments if each is not type(None)])
    if origin is tuple and arguments[1:] != (...,):
        return arguments[key] if isinstance(key, int) and -len(arguments) <= key < len(arguments) else Any
    if isinstance(origin, type) and arguments and issubclass(origin, Mapping | Sequence):
        return arguments[-1 if issubclass(origin, Mapping) else 0]
    if hasattr(annotation, "__required_keys__"):  # A TypedDict, of `typing` or of `typing_extensions`.
        try:
            return typing.get_type_hints(annotation).get(str(key), Any)
        except NameError:  # It names what exists only for linters.
            pass
    return Any


def _container(outputs: Any) -> Any:
    parts = [annotation_of(each) for each in (outputs.values() if isinstance(outputs, dict) else outputs)]
    if all(each is Any for each in parts):
        return Any
    parts = [each if each is Any else typing.Optional[each] for each in parts]  # noqa: UP045 (a skipped one is None)
    if not isinstance(outputs, dict):
        return tuple[tuple(parts)]  # type: ignore[misc]
    if not all(isinstance(key, str) for key in outputs):
        return dict[Any, typing.Union[tuple(parts)]]  # type: ignore[misc]  # noqa: UP007
    from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read typing's own.

    return TypedDict("Outputs", dict(zip(outputs, parts, strict=True)))  # type: ignore[operator]
