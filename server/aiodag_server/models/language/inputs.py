"""These are the types of a language model's inputs, and the check of a call against them."""

import functools
import inspect
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

import aiodag

StopText = Annotated[str, Field(max_length=1000)]
Stop = StopText | Annotated[list[StopText], Field(max_length=64, fail_fast=True)] | None
Temperature = Annotated[float, Field(ge=0, le=100)]
TopP = Annotated[float | None, Field(ge=0, le=1)]
TopK = Annotated[int | None, Field(ge=-1)]
MinP = Annotated[float | None, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float | None, Field(ge=0.001, le=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
LogitBias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]] | None, Field(max_length=1024)]
AnyMaxTokens = Annotated[int | None, Field(ge=0, examples=[64])]
Prompt = Annotated[str, Field(examples=["Once upon a time"])]
Tokens = Annotated[list[int], Field(fail_fast=True)]
Object = dict[str, Any]
Message = Annotated[dict[str, str | list[Object] | None], Field(max_length=64)]
Messages = Annotated[list[Message], Field(max_length=10_000, fail_fast=True)]
Tools = Annotated[list[Object] | None, Field(max_length=512)]
ToolChoice = Literal["none", "auto", "required"] | Object | None
Alternatives = Annotated[int, Field(ge=0, le=20)]
CONVERSATION = Field(examples=[[{"role": "user", "content": "Name three colours."}]])

Method = TypeVar("Method")


def checked(method: Method) -> Method:
    """A call from another node is not checked by HTTP, and a bad setting must not reach a shared batch."""
    function: Any = method
    validating = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, *named = signature.bind(self, *args, **kwargs).arguments.items()  # By name, so that an error has it.
        try:
            return validating(self, **dict(named))
        except ValidationError as error:
            first = error.errors()[0]
            raise aiodag.InvalidInputError(f"{first['loc'][0]}: {first['msg']}") from None

    return start  # type: ignore[return-value]
