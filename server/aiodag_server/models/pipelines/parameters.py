"""A request may set these arguments of a pipeline. Some of the others name files, URLs, or code to run."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field
from typing_extensions import TypedDict

import aiodag

_Text = Annotated[str, Field(max_length=10_000)]
_Labels = Annotated[list[_Text], Field(min_length=1, max_length=256)]
_Count = Annotated[int, Field(ge=1, le=16)]
_Tokens = Annotated[int, Field(ge=1, le=4096)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


class Generation(TypedDict, total=False):
    max_new_tokens: _Tokens
    min_new_tokens: _Tokens
    do_sample: bool
    temperature: Annotated[
        float, Field(ge=0.001, le=100, description="For the likeliest tokens, set do_sample to false.")
    ]
    top_k: Annotated[int, Field(ge=0)] | None
    top_p: _Fraction
    num_beams: _Count
    num_return_sequences: _Count
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)]
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=100)]
    length_penalty: Annotated[float, Field(ge=-10, le=10)]
    language: _Text
    task: Literal["transcribe", "translate"]


@pydantic.with_config(pydantic.ConfigDict(extra="forbid"))
class Parameters(Generation, total=False):
    truncation: bool
    function_to_apply: Literal["sigmoid", "softmax", "none"]
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"]
    ignore_labels: Annotated[list[_Text], Field(max_length=256)]
    stride: Annotated[int, Field(ge=0, le=256)]
    targets: _Labels
    candidate_labels: _Labels
    hypothesis_template: Annotated[_Text, Field(pattern=r"^[^{}]*\{\}[^{}]*$")]
    multi_label: bool
    return_full_text: bool
    return_timestamps: bool | Literal["word", "char"]
    return_language: bool
    chunk_length_s: Annotated[float, Field(ge=5, le=60)]
    prompt: _Text
    text: _Text
    question: _Text
    threshold: _Fraction
    mask_threshold: _Fraction
    subtask: Literal["semantic", "instance", "panoptic"]
    pool: bool


_ADAPTER = pydantic.TypeAdapter(Parameters)


def check_parameters(parameters: Any) -> dict[str, Any]:
    try:
        return dict(_ADAPTER.validate_python({} if parameters is None else parameters))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise aiodag.InvalidInputError(
            f"{'.'.join(map(str, ('parameters', *first['loc'][:1])))}: {first['msg']}"
        ) from None
