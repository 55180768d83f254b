"""Large bodies and replies are worked on in steps, which must give just what one call would."""

import asyncio
import base64
import dataclasses
import gc
import gzip
import json
import random
from collections.abc import Sequence

import msgpack
import msgspec
import numpy
import pydantic
import pytest
from numpy.typing import NDArray

import aiodag
from aiodag.client import wire
from aiodag_server import create_app
from aiodag_server.http import offloading
from aiodag_server.http.payloads import encoding, formats, large_json, large_msgpack, schemas
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.problems import Problem
from tests.service.graphs import graph
from tests.service.serving import serving
from tests.support import until

GZIP = {"content-encoding": "gzip"}
TEXTS = ["", "a", '"', "\\", '\\"', "\\\\", "],[", "{", ",", "é€😀", "\n", "x" * 40]


def random_value(rng, depth=0):
    kind = rng.random() if depth < 5 else 1
    if kind < 0.35 or not depth:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(8))]
    if kind < 0.55:
        return {rng.choice(TEXTS): random_value(rng, depth + 1) for _ in range(rng.randrange(5))}
    return rng.choice([None, True, -1.5, 2**63, rng.randrange(99), rng.choice(TEXTS)])


@pytest.fixture
def tiny_steps(monkeypatch):
    monkeypatch.setattr(large_json, "_PIECE_BYTES", 7)
    monkeypatch.setattr(large_msgpack, "_PIECE_BYTES", 7)
    monkeypatch.setattr(encoding, "LIGHT", 12)
    monkeypatch.setattr(encoding, "_BASE64_PIECE", 6)


def outcome(decode, *args):
    try:
        return repr(decode(*args))  # It shows the order of keys too.
    except (msgspec.DecodeError, UnicodeDecodeError, Problem):
        return "refused"


@pytest.mark.usefixtures("tiny_steps")
def test_json_in_pieces_equals_json_at_once_also_when_it_is_damaged():
    rng, decoder, refused = random.Random(0), Decoder(100, 100, 10**6), 0
    texts = [b'{"a":[1,2,3],"b":0,"a":[4,5,6,7,8],"":{"a":1,"a":[1,2,3]}}', b"[1,2,3],[4,5,6]", b"[1,2,3,4,5,]", b"1,2"]
    for _ in range(600):
        text = json.dumps(random_value(rng), indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode()
        at = rng.randrange(len(text))
        texts += [
            text,
            text[:at] + rng.choice([b"", b",", b"]", b"}", b"[", b'"', b"\\"]) + text[at + rng.randrange(2) :],
        ]
    for text in texts:
        expected = outcome(msgspec.json.decode, text)
        assert outcome(decoder._large_json, text) == expected, text
        refused += expected == "refused"
    assert 200 < refused < 600


@pytest.mark.usefixtures("tiny_steps")
def test_messagepack_in_pieces_equals_messagepack_at_once():
    rng, decoder = random.Random(0), Decoder(100, 100, 10**6)
    for _ in range(300):
        body = wire.encode([random_value(rng), {(1, (2,)): b"bytes"}, numpy.arange(3)])
        assert repr(decoder._large_msgpack(body)) == repr(wire.decode(body))
        for damaged in (body[:-1], body + b"\0", b"\xdd\x7f\xff\xff\xff" * 9 + body):
            with pytest.raises(ValueError, match=r"cut short|after its end|exceeds"):
                decoder._large_msgpack(damaged)


@dataclasses.dataclass
class Record:
    values: list


class Strict(pydantic.BaseModel, strict=True):
    values: list[float]


class Model(pydantic.BaseModel):
    values: list


@pytest.mark.usefixtures("tiny_steps")
@pytest.mark.parametrize("chosen", [encoding.JSON, encoding.MSGPACK], ids=["json", "msgpack"])
def test_encoding_in_pieces_equals_encoding_at_once(chosen):
    rng = random.Random(0)
    others = [numpy.arange(120).reshape(2, 3, 20), numpy.zeros((30, 0)), rng.randbytes(1000), set(range(30))]
    others += [Record([*range(30)]), Model(values=[*range(30)]), dict.fromkeys(range(20), "x" * 900), tuple(range(30))]
    others.append(numpy.arange(140_000).reshape(-1, 2).T if chosen is encoding.MSGPACK else None)
    for value in [*others, others, *(random_value(rng) for _ in range(300))]:
        assert chosen.encode_in_steps(value) == chosen.encode(value)


@pytest.mark.parametrize("chosen", [encoding.JSON, encoding.MSGPACK], ids=["json", "msgpack"])
@pytest.mark.parametrize("hold", [lambda each: each, lambda each: (each,), lambda each: {"key": each}, Record])
@pytest.mark.parametrize("length", [1, 2 * encoding.LIGHT])
def test_a_value_that_holds_itself_is_refused_and_one_that_is_held_twice_is_not(chosen, hold, length):
    values = [*range(length)]
    twice = [hold(values), hold(values)]
    assert chosen.encode_in_steps(twice) == chosen.encode(twice)
    values.append(hold(values))
    with pytest.raises(ValueError, match="type list holds itself"):
        chosen.encode_in_steps(values)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[int], ["x"] * 2000),
        (tuple[int, ...], ["x"] * 2000),
        (set[int], ["x"] * 2000),
        (frozenset[int], ["x"] * 2000),
        (Sequence[int], ["x"] * 2000),
        (dict[str, int], dict.fromkeys(map(str, range(2000)), "x")),
        (list[tuple[int, ...]] | None, [["x"] * 50] * 2000),
    ],
)
async def test_a_run_of_wrong_items_makes_one_error(annotation, value):
    validate = schemas.validator(annotation, lambda _: None)
    with pytest.raises(pydantic.ValidationError) as at_once:
        validate(value, False)
    with pytest.raises(pydantic.ValidationError) as in_steps:
        await offloading.offload(validate, value, False)
    assert at_once.value.error_count() == in_steps.value.error_count() == 1


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[int] | list[str], ["1"] * 2000),
        (tuple[float, ...], [1] * 2000),
        (set[int] | None, [*range(2000)]),
        (pydantic.conlist(int, min_length=1999, max_length=2000), [1] * 2000),
        (list[Model], [{"values": [1] * 600}] * 600),
        (Sequence[int], [1] * 2000),
        (Strict, {"values": [1.0] * 2000}),
        (list[float], numpy.arange(2000.0)),
    ],
)
async def test_checking_in_steps_equals_checking_at_once(annotation, value):
    validate = schemas.validator(annotation, lambda _: None)
    assert repr(await offloading.offload(validate, value, False)) == repr(validate(value, False))


async def test_work_that_is_cancelled_stops_and_gives_the_collector_back():
    steps, thresholds = [], gc.get_threshold()

    def endless():
        try:
            while True:
                steps.append(None)
                offloading.pause()
        finally:
            steps.append("ended")

    task = asyncio.create_task(offloading.offload(endless))
    await until(lambda: steps)
    task.cancel()
    await until(lambda: steps[-1] == "ended" and gc.get_threshold() == thresholds)


@aiodag.actor
class Large:
    def echo(self, value):
        return value

    def array(self, values: NDArray[numpy.float32]):
        return values

    def size(self, data: bytes) -> int:
        return len(data)

    def rows(self, count: int):
        yield numpy.arange(count)


@pytest.fixture(scope="module")
async def server():
    large = Large.bind()
    with aiodag.InputNode() as inp:
        part = large.echo.bind(inp["rows"][-1])
    graphs = {name: graph(getattr(large, name)) for name in ("echo", "array", "size", "rows")}
    async with serving(create_app(graphs | {"part": part}, launcher="local", max_containers=100_000)) as served:
        yield served


@pytest.fixture
def turns(monkeypatch):
    """Counts how often offloaded work lets the loop run."""
    count, wait = [], offloading._Job.wait_for_the_loop
    monkeypatch.setattr(offloading, "_STEP_SECONDS", 0)
    monkeypatch.setattr(offloading._Job, "wait_for_the_loop", lambda job: count.append(wait(job)))
    return count


ROWS = [[float(n)] * 500 for n in range(1000)]


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [("echo", ROWS, ROWS), ("array", ROWS, ROWS), ("part", {"rows": ROWS}, ROWS[-1])],
    ids=["echo", "array", "part"],
)
@pytest.mark.parametrize("media_type", [formats.JSON, formats.MSGPACK])
async def test_the_loop_gets_turns_during_a_large_request(http, turns, name, body, expected, media_type):
    data, headers = (
        encoding.BY_MEDIA_TYPE[media_type].encode(body),
        {"content-type": media_type, "accept": formats.JSON},
    )
    async with http.post(f"/graphs/{name}", data=gzip.compress(data, 1), headers=headers | GZIP) as response:
        assert await response.json() == expected
    assert len(turns) > 20


async def test_and_during_a_large_item_or_file(http, turns):
    async with http.post("/graphs/rows", json=1_000_000, headers={"accept": formats.LINES}) as response:
        assert json.loads(await response.read()) == list(range(1_000_000))
    assert len(turns) > 20
    text = base64.encodebytes(bytes(2_000_000)).decode()
    data, headers = gzip.compress(json.dumps(text).encode()), GZIP | {"content-type": formats.JSON}
    async with http.post("/graphs/size", data=data, headers=headers) as response:
        assert await response.json() == 2_000_000


@pytest.mark.parametrize(("count", "expected"), [(99_999, 200), (100_000, 413), (5_000_000, 413)])
async def test_the_number_of_containers_is_limited(http, count, expected):
    bodies = {
        formats.JSON: b"[" + b"[]," * (count - 1) + b"{}]",
        formats.MSGPACK: msgpack.Packer().pack_array_header(count) + b"\x90" * count,
    }
    for media_type, body in bodies.items():
        headers = GZIP | {"content-type": media_type}
        async with http.post("/graphs/echo", data=gzip.compress(body, 1), headers=headers) as response:
            text = await response.read()
        assert (response.status, b"more than 100000 arrays and objects" in text) == (expected, expected == 413)


@pytest.mark.parametrize(("levels", "expected"), [(100, 200), (101, 400), (5000, 400)])
async def test_nesting_is_limited_in_a_large_body_too(http, levels, expected):
    for media_type, body in (
        (formats.JSON, b"[" * levels + b"0," * 200_000 + b"0" + b"]" * levels),
        (formats.JSON, b"[" * levels + b"]" * (levels - 1) + b",0" * 200_000 + b"]"),
        (formats.MSGPACK, b"\x91" * (levels - 1) + msgpack.packb([0] * 200_000)),
    ):
        async with http.post("/graphs/echo", data=body, headers={"content-type": media_type}) as response:
            text = await response.read()
        assert (response.status, b"the limit is 100 levels" in text) == (expected, expected == 400)
