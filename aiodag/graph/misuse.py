"""Refuses to let a node pass for the value that it stands for, which does not exist until a request runs."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from aiodag.errors import GraphError

open_block: ContextVar[Any] = ContextVar("aiodag_block", default=None)
"""This is the `with InputNode()` block that is being written."""

REPR_PREFIX = "<aiodag placeholder "

_BINARY_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "matmul": "@",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_USES = {
    **{side + name: f"used with {sign}" for name, sign in _BINARY_OPERATORS.items() for side in ("", "r")},
    **dict.fromkeys(("lt", "le", "gt", "ge"), "compared"),
    **dict.fromkeys(("neg", "pos", "abs", "invert", "round", "int", "float", "complex", "index"), "used as a number"),
    "len": "measured with len()",
    "call": "called",
    "bytes": "turned into bytes",
    "fspath": "used as a path",
}


class NoSuchMethodError(GraphError, AttributeError):
    """It is also an AttributeError, so that `hasattr` works on an actor."""


class NotAValueError(GraphError, TypeError):
    """It is also a TypeError, which is how Python says that an object does not support an operation."""

    def __init__(self, use: str) -> None:
        super().__init__(
            f"a node cannot be {use}, because it has no value until a request runs: "
            "pass the node to a method, and do that there"
        )


class Placeholder:
    """Text and equality work as for any object once the block has ended, so that a graph can be printed and stored."""

    def __repr__(self) -> str:
        return f"{REPR_PREFIX}{type(self).__name__} at {id(self):#x}>"

    def __str__(self) -> str:
        return format(self)

    def __format__(self, specification: str) -> str:
        if open_block.get() is not None:
            raise NotAValueError("turned into text")
        return format(repr(self), specification)

    def __eq__(self, other: object) -> bool:
        if self is not other and other is not None and open_block.get() is not None and not self._may_compare(other):
            raise NotAValueError("compared")
        return self is other

    def _may_compare(self, other: object) -> bool:
        return False

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise GraphError("a node has no value until a request runs: branch inside a method or a flow")

    def __iter__(self) -> NoReturn:
        raise GraphError("a node cannot be unpacked or looped over: pick parts with node[0], node['key']")


def _refusal(use: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotAValueError(use)

    return refuse


for _name, _use in _USES.items():
    setattr(Placeholder, f"__{_name}__", _refusal(_use))
