"""The example that the console, /docs and the curl line show is one that the graph takes."""

import datetime
import decimal
import enum
import io
import ipaddress
import subprocess
import uuid
from typing import Annotated, Literal

import numpy
import numpy.typing
import pydantic
import pytest
from PIL import Image
from pydantic import Field

import aiodag
from aiodag_server.http.payloads import examples, schemas
from tests.service.serving import serve_command, session_with
from tests.support import ROOT


class Colour(enum.Enum):
    RED = "red"


class Tree(pydantic.BaseModel):
    size: int = Field(gt=10, alias="Size")
    parent: "Tree | None"
    children: list["Tree"]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def limited(annotation, **constraints):
    return Annotated[annotation, Field(**constraints)]


ANNOTATIONS = [
    *(limited(int, **each) for each in [{"ge": 5}, {"lt": 0}, {"gt": 1, "le": 2}, {"gt": 7, "multiple_of": 7}]),
    *(limited(float, **each) for each in [{"gt": 0, "lt": 1}, {"le": -0.5}, {"gt": 1e30}, {"ge": 0.3, "le": 0.3}]),
    limited(float, gt=0, lt=1, multiple_of=0.25),
    limited(decimal.Decimal, gt=5, max_digits=3),
    *(limited(str, **each) for each in [{"min_length": 40}, {"max_length": 3}, {"pattern": "^x", "min_length": 5}]),
    *(limited(str, pattern=each) for each in [r"^[A-Z]{2}-\d{4}$", r"^(en|de)(_[^\W\d]+)?$", r"^\S+@\S+\.[а-я]+$"]),  # noqa: RUF001
    limited(str, pattern="^[0-9a-f]+$", min_length=32),
    bytes,
    limited(list[float], min_length=384),
    limited(list[int], max_length=0),
    limited(set[limited(int, le=0)], min_length=3),
    limited(frozenset[str], min_length=2),
    limited(dict[str, int], min_length=2),
    limited(Cat | Dog, discriminator="kind"),
    tuple[str, limited(int, ge=3)],
    dict[int, str],
    dict[Colour, list[bool]],
    dict[limited(str, pattern="^x_"), int],
    None | Colour,
    Literal["only"],
    Tree,
    Annotated[str | None, pydantic.WithJsonSchema({"type": ["null", "string"]})],
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, pydantic.AwareDatetime, uuid.UUID),
    *(pydantic.HttpUrl, pydantic.UUID1, pydantic.Base64Str, pydantic.Json[list[int]], ipaddress.IPv6Network),
    numpy.typing.NDArray[numpy.uint8],
]


@pytest.mark.parametrize("full", [False, True])
def test_an_example_meets_its_annotation(full):
    for annotation in ANNOTATIONS:
        example = examples.request(schemas.json_schema(annotation), {}, full=full)
        assert example is not None, annotation
        schemas.validator(annotation, lambda _: None)(example["body"])


@pytest.mark.parametrize(
    "annotation",
    [
        limited(str, pattern=r"^\p{Greek}$"),
        limited(list[limited(list[int], min_length=10**6)], min_length=10**6),
        limited(set[bool], min_length=3),
        limited(int, gt=1, lt=2),
        limited(int, json_schema_extra={"minimum": "low"}),
    ],
)
def test_where_none_is_found_none_is_made_up(annotation):
    assert examples.request(schemas.json_schema(annotation), {}) is None


@aiodag.flow
async def ask(
    text,
    size: limited(int, ge=8),
    language: limited(str, examples=["de"]) | None = None,
    style: limited(str, examples=["it's short"]) = "long",
    seed: int | None = None,
):
    return [text, size, language, style, seed]


@aiodag.flow
async def converse(messages: list[dict[str, str]] | None = None, prompt: str | None = None):
    return [messages[0]["role"], prompt]


@aiodag.flow
async def mixed(day: datetime.date, /, *, sizes: limited(list[int], min_length=2), note: str, loud: bool = False):
    return [day.year, sizes, note, loud]


@aiodag.flow
async def measure(image: bytes):
    return Image.open(io.BytesIO(image)).convert("RGB").size


served = {"ask": ask, "converse": converse, "mixed": mixed, "measure": measure}
ANSWERS = {
    "ask": """["Once upon a time",8,"de","it's short",null]""",
    "converse": '["user",null]',
    "mixed": '[2030,[1,1],"Once upon a time",false]',
    "measure": "[1,1]",
}


async def test_the_curl_lines_and_the_examples_of_the_api_give_answers(tmp_path):
    log = tmp_path / "log"
    with serve_command(f"{__name__}:served", log=log, cwd=ROOT) as (_, url):
        lines = [line for line in log.read_text().splitlines() if "curl " in line]
        assert [subprocess.check_output(line, shell=True, text=True) for line in lines] == list(ANSWERS.values())
        async with session_with(url) as http:
            async with http.get("/openapi.json") as response:
                paths = (await response.json())["paths"]
            for name, answer in ANSWERS.items():
                operation = paths[f"/graphs/{name}"]["post"]
                body = operation["requestBody"]["content"]["application/json"]["example"]
                query = {each["name"]: each["example"] for each in operation.get("parameters", []) if "example" in each}
                async with http.post(f"/graphs/{name}", json=body, params=query) as response:
                    assert await response.text() == answer
