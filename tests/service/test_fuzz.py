"""Generated input: the binary decoders under hypothesis, and the OpenAPI document under schemathesis.

Both are seeded. AIODAG_TEST_SEEDS runs more examples.
"""

import asyncio
import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import hypothesis
import msgpack
import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import aiodag
import aiodag_server
from aiodag.client import wire
from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.problems import Problem
from tests.service.graphs import Document, shout
from tests.service.serving import serving, status
from tests.support import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

SEEDS = int(os.environ.get("AIODAG_TEST_SEEDS", 60))
seeded = hypothesis.settings(
    max_examples=4 * SEEDS,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)

TENSOR_DTYPES = sorted(name for name, each in vars(torch).items() if isinstance(each, torch.dtype))
DATATYPE_SIZES = {
    "BOOL": 1,
    "UINT8": 1,
    "INT16": 2,
    "UINT64": 8,
    "INT64": 8,
    "FP16": 2,
    "BF16": 2,
    "FP32": 4,
    "FP64": 8,
}

shapes = st.lists(st.integers(0, 3), max_size=3)
wild_shapes = st.lists(st.sampled_from([0, 1, 2, -1, 2**20, 2**39, 2**63, 2**64 - 1]), max_size=70)
plain_values = st.one_of(
    st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(max_size=4), st.binary(max_size=4)
)


def exactly(size):
    return st.binary(min_size=size, max_size=size)


@st.composite
def extensions(draw):
    """Mostly well formed, since random bytes would hardly get past the first check."""
    if draw(st.booleans()):
        dtype = draw(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(max_len=2) | arrays.byte_string_dtypes())
        code, name, size = 1, dtype.str, dtype.itemsize
    else:
        name = draw(st.sampled_from(TENSOR_DTYPES))
        code, size = 2, getattr(torch, name).itemsize
    shape = draw(shapes)
    parts = [name, shape, draw(exactly(size * math.prod(shape)))]
    match draw(st.integers(0, 9)):
        case 7:
            parts[0] = draw(st.from_regex(r"[<>|][biufcSUMmOV]\d{1,9}(\[\w{1,4}\])?", fullmatch=True))
        case 8:
            parts[1:] = draw(wild_shapes), b""
        case 9:
            parts[draw(st.integers(0, 2))] = draw(plain_values)
    return msgpack.ExtType(code, msgpack.packb(parts))


others = st.builds(msgpack.ExtType, st.integers(0, 127), st.binary(max_size=8)) | st.builds(
    msgpack.Timestamp, st.integers(-(2**63), 2**63 - 1)
)
values = st.recursive(
    extensions() | st.one_of(plain_values, others).map(lambda each: each),  # `map` keeps the choice even.
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(plain_values | others, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, bodies):
    body = draw(bodies)
    if draw(st.integers(0, 3)) < 3:
        return body
    at = draw(st.integers(0, len(body)))
    return body[:at] + draw(st.binary(max_size=5)) + body[at + draw(st.integers(0, 5)) :]


@st.composite
def inference_bodies(draw):
    """The length of the JSON, and the body."""
    shape, datatype = draw(shapes), draw(st.sampled_from([*DATATYPE_SIZES, "BYTES"]))
    count = math.prod(shape)
    if datatype == "BYTES":
        element = st.binary(max_size=3) | st.sampled_from([b"text", b'{"title": "t"}', b"[1]"])
        elements = draw(st.lists(element, min_size=count, max_size=count))
        data = b"".join(struct.pack("<I", len(each)) + each for each in elements)
    else:
        data = draw(exactly(count * DATATYPE_SIZES[datatype]))
    tensor = {"name": "value", "shape": shape, "datatype": datatype, "parameters": {"binary_data_size": len(data)}}
    json_values = plain_values.filter(lambda each: not isinstance(each, bytes))
    match draw(st.integers(0, 9)):
        case 6:
            tensor |= {"parameters": None, "data": draw(st.lists(json_values | st.lists(json_values), max_size=3))}
            data = b""
        case 7:
            tensor |= {"shape": draw(wild_shapes), "parameters": {"binary_data_size": 0}}
            data = b""
        case 8:
            tensor["parameters"] = {"binary_data_size": draw(json_values)}
        case 9:
            tensor[draw(st.sampled_from(list(tensor)))] = draw(json_values)
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": draw(st.booleans())}}).encode()
    return len(head), draw(damaged(st.just(head + data)))


def taking(annotation):
    """A flow that cannot fail, so that any 500 is the server's."""

    async def take(value) -> str:
        return type(value).__name__

    take.__annotations__["value"] = annotation
    return aiodag.flow(take)


@aiodag.flow
async def echo(value):
    return value


@aiodag.flow
async def chat(messages: list[dict[str, str]], max_tokens: int = 2, stop: list[str] | None = None):
    yield "a piece"


@aiodag.flow
async def embed(texts: list[str]):
    return [[len(text)] for text in texts]


@aiodag.flow
async def mixed(data: bytes, /, scale: float = 1, *, tags: list[int] | None = None) -> int:
    return len(data)


ANNOTATIONS = {
    "anything": object,
    "array": numpy.ndarray,
    "int16": numpy.typing.NDArray[numpy.int16],
    "tensor": torch.Tensor,
    "number": float,
    "text": str | None,
    "bytes": bytes,
    "rows": list[list[int]],
    "document": Document,
}


@pytest.fixture(scope="module")
async def server():
    graphs = {name: taking(each) for name, each in ANNOTATIONS.items()}
    graphs |= {"echo": echo, "chat": chat, "embed": embed, "shout": shout, "mixed": mixed}
    async with serving(aiodag_server.create_app(graphs, launcher="inline", api_key="key")) as served:
        yield served


@pytest.fixture
async def post(http):
    """For hypothesis, which runs on a thread while this loop serves."""
    loop = asyncio.get_running_loop()

    def post(path, body, headers):
        request = http.post(path, data=body, headers=headers | {"x-api-key": "key"})
        return asyncio.run_coroutine_threadsafe(status(request), loop).result(PATIENCE)

    return post


@seeded
@given(damaged(values.map(msgpack.packb)) | st.binary())
def test_msgpack_is_refused_or_decodes_to_what_can_be_sent_back(body):
    try:
        value = Decoder(100, 1 << 20, 1 << 20).decode(body, formats.MSGPACK)
    except Problem as problem:
        assert problem.status == 400
    else:
        again = wire.encode(value)
        assert wire.encode(wire.decode(again)) == again


async def test_no_msgpack_body_is_a_500(post):
    seen = set()

    @seeded
    @given(st.sampled_from(list(ANNOTATIONS)), damaged(values.map(lambda value: msgpack.packb([value]))))
    def check(name, body):
        seen.add(got := post(f"/graphs/{name}", body, {"content-type": formats.MSGPACK}))
        assert got < 500, (name, body)

    await asyncio.to_thread(check)
    assert seen == {200, 400, 422}


async def test_no_binary_tensor_is_a_500(post):
    seen = set()

    @seeded
    @given(st.sampled_from(["echo", *ANNOTATIONS]), inference_bodies())
    def check(name, length_and_body):
        length, body = length_and_body
        seen.add(got := post(f"/v2/models/{name}/infer", body, {"inference-header-content-length": str(length)}))
        assert got < 500, (name, body)

    await asyncio.to_thread(check)
    assert seen == {200, 400}


@pytest.mark.slow
async def test_schemathesis_finds_no_500_no_hang_and_no_reply_that_the_document_does_not_describe(server, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"
    phases = "coverage,fuzzing" if "AIODAG_TEST_SEEDS" in os.environ else "fuzzing"  # Coverage is slow.
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server[1]}/openapi.json"),
        *("--header=Authorization: Bearer key", f"--checks={checks}", f"--phases={phases}"),
        *(f"--max-examples={SEEDS // 10 + 1}", "--seed=0", f"--request-timeout={PATIENCE}", "--warnings=off"),
    ]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 28" in done.stdout
