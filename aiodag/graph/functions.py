"""Inspects a user's function without calling it."""

import enum
import inspect
import types
import typing
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any


class Kind(enum.Enum):
    DEF = "def"
    ASYNC = "async def"
    GENERATOR = "generator"
    ASYNC_GENERATOR = "async generator"

    @property
    def yields(self) -> bool:
        return self in (Kind.GENERATOR, Kind.ASYNC_GENERATOR)

    @property
    def is_async(self) -> bool:
        return self in (Kind.ASYNC, Kind.ASYNC_GENERATOR)


def kind_of(function: Callable[..., Any]) -> Kind:
    """Looks through plain decorators, which hand on the coroutine or generator of what they wrap."""
    if inspect.isasyncgenfunction(function):
        return Kind.ASYNC_GENERATOR
    if inspect.iscoroutinefunction(function):
        return Kind.ASYNC
    if inspect.isgeneratorfunction(function):
        return Kind.GENERATOR
    wrapped = getattr(function, "__wrapped__", None)
    return Kind.DEF if wrapped is None else kind_of(wrapped)


def resolve_annotation(function: Callable[..., Any], annotation: Any) -> Any:
    """Gives one annotation of `function` as a type. That is `Any` if it is absent, or names what only linters see."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"value": annotation})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def result_annotation(function: Callable[..., Any]) -> Any:
    """Gives the type that `function` returns or, for a generator, yields."""
    annotation = resolve_annotation(function, inspect.signature(function).return_annotation)
    return item_annotation(annotation) if kind_of(function).yields else annotation


def async_iterator_in(annotation: Any) -> Any:
    """Gives the async iterator's type if the annotation is one, perhaps annotated or optional. Otherwise gives None."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return async_iterator_in(arguments[0])
    if origin in (typing.Union, types.UnionType):
        others = [each for each in arguments if each is not type(None)]
        return async_iterator_in(others[0]) if len(others) == 1 else None
    return annotation if (origin or annotation) in (AsyncIterator, AsyncIterable, AsyncGenerator) else None


def item_annotation(iterator: Any) -> Any:
    return next(iter(typing.get_args(iterator)), Any)
