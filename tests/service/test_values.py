"""What a client sends and gets is what the annotations and the schema say, or a clear error."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgpack
import numpy
import pytest
from numpy.typing import NDArray
from prometheus_client import Counter
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer
from typing_extensions import TypedDict
from yarl import URL

import aiodag
from aiodag.client import Client, wire
from aiodag_server import create_app
from aiodag_server.http.payloads import formats
from aiodag_server.http.problems import Problem
from tests.kit import Kit
from tests.service.graphs import graph
from tests.service.serving import serving, status, status_becomes

GREETINGS = Counter("test_greetings", "Greetings given", ["actor"])


class Public(BaseModel):
    user_name: str = Field(serialization_alias="userName")
    photo: Annotated[bytes, PlainSerializer(bytes.hex, when_used="json")] = b"\xff"


class Private(Public):
    password: str


@dataclasses.dataclass
class Point:
    x: int


@dataclasses.dataclass
class SecretPoint(Point):
    password: str


class Loose(TypedDict):
    rows: list[list[float]]
    user: Public


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")
    top_k: int = Field(1, alias="topK")


class UnknownVoice(aiodag.InvalidInputError):
    def __init__(self, name, known):
        super().__init__(f"{name} is not one of {known}")


ANN = {"userName": "ann", "photo": "ff"}


@aiodag.actor
class Typed:
    def user(self, kind: str) -> Public:
        fields = {"user_name": "ann", "password": "secret"}
        return {"subclass": Private(**fields), "dict": fields, "skip": aiodag.SKIP, "wrong": {"password": "x"}}[kind]

    def users(self, kind: str) -> Iterator[list[Public]]:
        yield [self.user(kind)]

    def named(self, kind: str) -> dict[str, Public]:
        return {"first": self.user(kind)}

    def loose(self) -> Loose:
        return {"rows": numpy.ones((1, 2)), "user": aiodag.SKIP, "password": "secret"}

    def lazy(self, kind: str) -> tuple[Iterable[Public], int] | None:
        return [self.user(kind)], 2.5

    def point(self) -> Point:
        return SecretPoint(1, "secret")

    def limited(self, n: int = Field(3, le=5, alias="N")) -> int:
        return n

    def positive(self, n: int = Field(3, gt=0)) -> int:
        return n

    def top_k(self, options: Options) -> int:
        return options.top_k

    def floats(self, values: NDArray[numpy.float32]):
        return values

    def whole_numbers(self, values: numpy.ndarray):
        return values

    def greet(self, voice: str):
        GREETINGS.labels("theirs").inc()
        if voice != "alto":
            raise UnknownVoice(voice, ["alto"])


@pytest.fixture(scope="module")
async def server():
    typed = Typed.options(replicas=2).bind()
    with aiodag.InputNode() as inp:
        parts = {"user": typed.user.bind(inp.kind), "point": typed.point.bind()}
        parts |= {"first": typed.named.bind(inp.kind)["first"], "all": aiodag.whole(typed.users.bind(inp.kind))}
        several = aiodag.MultiOutputNode(parts)
    with aiodag.InputNode() as inp:
        lazy = typed.lazy.bind(inp.kind)
        loose = aiodag.MultiOutputNode([typed.loose.bind(), lazy[0], lazy[1]])
    with aiodag.InputNode() as inp:
        typed.limited.bind(inp.n)
        twice = typed.positive.bind(inp.n)
    names = {"user": "kind", "users": "kind", "limited": "n", "top_k": "options", "greet": "voice"}
    names |= {"floats": "values", "whole_numbers": "values"}
    graphs = {name: graph(getattr(typed, name), keyword) for name, keyword in names.items()}
    async with serving(
        create_app(graphs | {"several": several, "twice": twice, "loose": loose}, launcher="local")
    ) as served:
        yield served


async def post(http, name, **body):
    async with http.post(f"/graphs/{name}", json=body) as response:
        return response.status, await response.json(content_type=None)


async def test_a_field_gives_an_input_its_default_limits_and_alias(http):
    assert await post(http, "limited") == (200, 3)
    assert await post(http, "limited", n="5") == await post(http, "limited", N=5) == (200, 5)
    for name, n in (("limited", 9), ("twice", 9), ("twice", 0)):
        got, problem = await post(http, name, n=n)
        assert (got, problem["errors"][0]["field"]) == (422, "n")
    async with http.get("/graphs/limited") as response:
        schema = (await response.json())["input_schema"]["properties"]["n"]
    assert (schema["default"], schema["maximum"]) == (3, 5)


@pytest.mark.parametrize("kind", ["subclass", "dict"])
async def test_a_reply_has_the_declared_fields_and_no_others(http, client, kind):
    assert await post(http, "user", kind=kind) == (200, ANN)
    assert await client.execute("users", kind=kind) == [[ANN]]
    assert await client.execute("several", kind=kind) == {"user": ANN, "point": {"x": 1}, "first": ANN, "all": [[ANN]]}
    for route, body in (
        ("user/generate", {"text_input": kind}),
        ("users/generate_stream", {"text_input": kind}),
        ("user/infer", {"inputs": [{"name": "kind", "datatype": "BYTES", "shape": [1], "data": [kind]}]}),
    ):
        async with http.post(f"/v2/models/{route}", json=body) as response:
            text = await response.text()
        assert ("userName" in text, "secret" in text) == (True, False), text
    async with http.get("/graphs/user") as response:
        assert (await response.json())["output_schema"]["properties"].keys() == ANN.keys()


async def test_a_result_that_is_not_of_its_type_fails_and_a_skipped_one_is_null(http):
    assert (await post(http, "user", kind="wrong"))[0] == 500
    assert await post(http, "user", kind="skip") == (200, None)


async def test_only_what_leads_to_fields_is_checked(http):
    assert await post(http, "loose", kind="subclass") == (200, [{"rows": [[1, 1]], "user": None}, [ANN], 2.5])


async def test_a_model_with_aliases_arrives_whole_from_the_client(server):
    async with Client(server[1]) as client:
        assert await client.execute("top_k", options=Options(topK=7)) == 7


async def test_many_unknown_fields_make_one_error(http):
    got, problem = await post(http, "top_k", options=dict.fromkeys(map(str, range(20_000)), 0))
    assert (got, len(problem["errors"])) == (422, 1)


async def test_a_number_that_does_not_fit_is_refused(http, client):
    assert await post(http, "floats", values=[0.5, 1e38]) == (200, [0.5, pytest.approx(1e38)])
    assert await post(http, "floats", values=[2**70, 1]) == (200, [2.0**70, 1])
    assert "do not all fit float32" in (await post(http, "floats", values=[1e39]))[1]["detail"]
    with pytest.raises(aiodag.InvalidInputError, match="do not all fit float32"):
        await client.execute("floats", values=numpy.array([1e39]))
    assert numpy.isinf(await client.execute("floats", values=numpy.array([numpy.inf]))).all()
    assert await post(http, "whole_numbers", values=[1, 2**63 + 1]) == (200, [1, 2**63 + 1])
    assert (await post(http, "whole_numbers", values=[-1, 2**63 + 1]))[0] == 422


async def test_an_error_with_its_own_constructor_is_a_422_and_an_actors_counter_is_exported(http):
    for _ in range(3):
        got, problem = await post(http, "greet", voice="bass")
        assert (got, problem["detail"]) == (422, "bass is not one of ['alto']")
    async with http.get("/metrics") as response:
        families = [
            each for each in text_string_to_metric_families(await response.text()) if each.name == "test_greetings"
        ]
    assert len(families) == 1
    samples = families[0].samples
    assert sum(each.value for each in samples) == 3
    assert {(each.labels["actor"], each.labels["exported_actor"], each.labels["replica"]) for each in samples} == {
        ("Typed", "theirs", "0"),
        ("Typed", "theirs", "1"),
    }


async def test_a_graph_that_is_lost_for_good_fails_the_liveness_probes():
    with aiodag.InputNode():
        dying = Kit.options(max_restarts=0).bind().apply.bind(os._exit, 1)
    async with serving(create_app({"dying": dying}, launcher="local")) as (http, _):
        assert await status(http.get("/healthz")) == 200
        assert await status(http.post("/graphs/dying")) == 502
        for path in ("/healthz", "/v2/health/live"):
            await status_becomes(lambda path=path: http.get(path), 503)


def both_ways(value):
    as_json = json.loads(formats.encode_json(value))
    assert msgpack.unpackb(wire.encode(value)) == as_json
    return as_json


def test_pandas_values_keep_their_labels_or_are_refused():
    import pandas

    scores = pandas.Series([0.75, None], index=["cat", "dog"])
    assert both_ways(scores) == {"cat": 0.75, "dog": None}
    assert both_ways(pandas.DataFrame({"score": scores})) == {"score": {"cat": 0.75, "dog": None}}
    assert both_ways(pandas.DataFrame({"n": pandas.array([1, None], "Int64")})) == {"n": [1, None]}
    assert formats.encode_json(pandas.Series([1, 2, 3])[1:]) == b'{"1":2,"2":3}'
    assert both_ways(pandas.Series([1], pandas.to_datetime(["2026-01-02"]))) == {"2026-01-02T00:00:00": 1}
    assert both_ways(pandas.Series([1, 2], [True, False])) == {"true": 1, "false": 2}
    repeated_columns = pandas.DataFrame([[1, 2]], columns=["a", "a"])
    for ambiguous in (pandas.Series([1, 2], ["a", "a"]), repeated_columns, pandas.Series({("a", "b"): 1})):
        with pytest.raises(TypeError, match="repeated or nested labels"):
            formats.encode_json(ambiguous)


def test_arrays_keep_their_masks_field_names_and_times():
    assert both_ways(numpy.ma.array([[1, 2]], mask=[[False, True]])) == [[1, None]]
    assert both_ways(numpy.array([(1, 0.5)], [("id", "i4"), ("score", "f8")])) == [{"id": 1, "score": 0.5}]
    times = numpy.array(["2026-01-02", "NaT"], "datetime64[ns]")
    assert formats.encode_json(times) == b'["2026-01-02T00:00:00.000000000",null]'
    assert formats.encode_json([numpy.nan, numpy.float32("inf")]) == b"[null,null]"


async def test_a_query_that_is_not_utf8_is_refused_and_a_long_message_is_cut(http):
    async with http.post(URL("/graphs/greet?voice=caf%E9", encoded=True)) as response:
        assert (response.status, "not UTF-8" in await response.text()) == (400, True)
    got, problem = await post(http, "top_k", options={"x" * 100_000: 1})
    assert (got, len(json.dumps(problem)) < 1000) == (422, True)
    assert len(Problem(422, "x" * 100_000).body["detail"]) == 10_000
