"""The application's own code runs inside the server too: in validators, and in the objects that it encodes."""

import dataclasses

import pydantic
import pytest

import aiodag
from aiodag_server import create_app
from tests.service.serving import serving


class Tagged(pydantic.BaseModel):
    tags: list[str]

    @pydantic.field_validator("tags")
    @classmethod
    def first_with_an_a(cls, tags):
        return [next(each for each in tags if "a" in each)]


@dataclasses.dataclass
class Unfinished:
    never_set: int = dataclasses.field(init=False)


class StopsWhenEncoded:
    def model_dump(self, **_):
        raise StopIteration


class StopsWhenUnpickled:
    def __reduce__(self):
        return next, (iter(()),)


SPOILERS = {each.__name__: each for each in (Unfinished, StopsWhenEncoded, StopsWhenUnpickled)}


@aiodag.actor
class Methods:
    def first(self, value: Tagged) -> str:
        return value.tags[0]

    def count_and_spoil(self, spoiler: str):
        yield from [*range(5), SPOILERS[spoiler](), 6]


@pytest.fixture(scope="module")
async def http():
    actor = Methods.bind()
    with aiodag.InputNode() as inp:
        first = actor.first.bind(inp)
    with aiodag.InputNode() as inp:
        spoiled = actor.count_and_spoil.bind(inp)
    async with serving(create_app({"first": first, "spoiled": spoiled}, launcher="inline")) as (session, _):
        yield session


@pytest.mark.parametrize("count", [1, 100_000])
async def test_a_validator_that_raises_stop_iteration_fails_its_request_and_is_logged(http, caplog, count):
    for tag, status in [("a", 200), ("b", 500)]:
        async with http.post("/graphs/first", json={"tags": [tag] * count}) as response:
            assert response.status == status
    assert "first_with_an_a" in caplog.text


@pytest.mark.parametrize("spoiler", ["Unfinished", "StopsWhenEncoded"])
async def test_the_items_before_one_that_cannot_be_encoded_arrive_and_then_its_error(http, spoiler):
    for _ in range(3):  # Items share a frame once their method is known to be quick.
        async with http.post("/graphs/spoiled", json=spoiler) as response:
            *items, ending = (await response.text()).strip().split("\n\n")
        assert items == [f"data: {number}" for number in range(5)] and ending.startswith("event: error")


async def test_an_item_that_stops_its_unpickling_fails_its_stream(http):
    async with http.post("/graphs/spoiled", json="StopsWhenUnpickled") as response:
        assert response.status == 500 or "event: error" in await response.text()
