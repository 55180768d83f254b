"""A parameter's default may be a pydantic `Field(...)`, as FastAPI's users write it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

EMPTY = inspect.Parameter.empty


@dataclass(frozen=True)
class Factory:
    """This is a default that is made anew for each request."""

    make: Callable[[], Any]

    def __repr__(self) -> str:
        return f"{getattr(self.make, '__name__', 'factory')}()"


def is_field(default: Any) -> bool:
    # pydantic is not imported here: a Field can exist only once it has been.
    return isinstance(default, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


def default_of(parameter: inspect.Parameter) -> Any:
    """Gives the value that the parameter has if it is left out, a Factory of that, or EMPTY."""
    if not is_field(field := parameter.default):
        return field
    if field.is_required():
        return EMPTY
    return field.default if field.default_factory is None else Factory(field.default_factory)


def constrained(annotation: Any, parameter: inspect.Parameter) -> Any:
    """Adds the limits and descriptions of the parameter's Field to `annotation`."""
    return Annotated[annotation, parameter.default] if is_field(parameter.default) else annotation


def with_plain_defaults(signature: inspect.Signature) -> inspect.Signature:
    """Gives a signature to check calls with. A required Field may follow a default, which Python forbids."""
    parameters = [each.replace(default=default_of(each)) for each in signature.parameters.values()]
    return inspect.Signature(parameters, __validate_parameters__=False)
