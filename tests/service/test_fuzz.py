"""Generated bodies, forms and WebSocket messages under hypothesis, and the OpenAPI document under schemathesis."""

import asyncio
import contextlib
import io
import json
import math
import os
import re
import struct
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import msgpack
import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import aiodag
import aiodag_server
from aiodag.client import wire
from aiodag_server.http.payloads import formats
from aiodag_server.http.payloads.decoding import Decoder
from aiodag_server.http.problems import Problem
from tests.fuzzing import SEEDS, damaged, seeded
from tests.service.graphs import Document, shout
from tests.service.serving import connection, handshake, serve_command, serving, session_with, stats, status
from tests.support import PATIENCE, until

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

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


def taking_live(annotation):
    async def take(values, times: int = 1):
        async for value in values:
            yield type(value).__name__

    take.__annotations__["values"] = AsyncIterator[annotation]
    return aiodag.flow(take)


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


UPLOADS = ANNOTATIONS | {"image": Image.Image, "files": list[bytes]}


@pytest.fixture(scope="module")
async def uploads():
    graphs = {name: taking(each) for name, each in UPLOADS.items()}
    graphs |= {f"live_{name}": taking_live(each) for name, each in UPLOADS.items()} | {"mixed": mixed}
    async with serving(aiodag_server.create_app(graphs, launcher="inline")) as (http, _):
        yield http


@pytest.fixture(scope="module")
async def server():
    graphs = {name: taking(each) for name, each in ANNOTATIONS.items()}
    graphs |= {"echo": echo, "chat": chat, "embed": embed, "shout": shout, "mixed": mixed}
    async with serving(aiodag_server.create_app(graphs, launcher="inline", api_key="key")) as served:
        yield served


async def on_this_loop(check):
    """Runs hypothesis on a thread, while this loop serves. `check` is given a function that awaits on this loop."""
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(check, lambda work: asyncio.run_coroutine_threadsafe(work, loop).result(PATIENCE))


async def post(http, path, body, headers):
    return await status(http.post(path, data=body, headers=headers | {"x-api-key": "key"}))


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


async def test_no_msgpack_body_is_a_500(http):
    seen = set()

    @seeded
    @given(st.sampled_from(list(ANNOTATIONS)), damaged(values.map(lambda value: msgpack.packb([value]))))
    def check(wait, name, body):
        seen.add(got := wait(post(http, f"/graphs/{name}", body, {"content-type": formats.MSGPACK})))
        assert got < 500, (name, body)

    await on_this_loop(check)
    assert seen >= {200, 400, 422}


async def test_no_binary_tensor_is_a_500(http):
    seen = set()

    @seeded
    @given(st.sampled_from(["echo", *ANNOTATIONS]), inference_bodies())
    def check(wait, name, length_and_body):
        length, body = length_and_body
        seen.add(
            got := wait(post(http, f"/v2/models/{name}/infer", body, {"inference-header-content-length": str(length)}))
        )
        assert got in (200, 400, 413), (name, body)

    await on_this_loop(check)
    assert seen >= {200, 400}


def picture(kind):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), kind)
    return file.getvalue()


json_texts = st.recursive(
    plain_values.filter(lambda each: not isinstance(each, bytes)),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["title", "times", "values", ""]), inner)
    ),
    max_leaves=3,
).map(json.dumps)
contents = damaged(
    json_texts.map(str.encode) | st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"]).map(picture)
)


@st.composite
def forms(draw):
    """The Content-Type, and the body."""
    body = b""
    for _ in range(draw(st.sampled_from([1, 1, 1, 0, 2, 3]))):
        name = draw(st.sampled_from([b"value"] * 4 + [b"0", b"scale", b"tags", b"", b"\xff", b'a"b']))
        more = draw(
            st.sampled_from([b"", b'; filename="a.png"', b'; filename=""', b"; filename*=utf-8''%ff", b"; name*0"])
        )
        kind = draw(
            st.sampled_from([b"", b"Content-Type: application/json\r\n", b"content-type: text/plain; charset=x\r\n"])
        )
        head = draw(damaged(st.just(b'Content-Disposition: form-data; name="%b"%b\r\n%b' % (name, more, kind))))
        body += b"--edge\r\n%b\r\n%b\r\n" % (head, draw(contents))
    boundary = draw(
        st.sampled_from(
            ["boundary=edge"] * 6 + ['boundary="edge"', "boundary=", "boundary*=x", "boundary=" + "e" * 300]
        )
    )
    return f"multipart/form-data; {boundary}", draw(damaged(st.just(body + b"--edge--\r\n")))


async def test_no_form_is_a_500(uploads):
    seen = set()

    @seeded
    @given(st.sampled_from([*UPLOADS, "mixed", "live_bytes", "live_image"]), forms())
    def check(wait, name, form):
        seen.add(got := wait(post(uploads, f"/graphs/{name}", form[1], {"content-type": form[0]})))
        assert got < 500

    await on_this_loop(check)
    assert seen >= {200, 400, 422}


async def converse(http, name, messages, is_binary):
    """Gives the status with which the server ends the request. It must end it, and say how."""
    async with http.ws_connect(
        f"/graphs/{name}", headers={wire.ARGUMENTS_HEADER: "split"} if is_binary else {}
    ) as socket:
        with contextlib.suppress(aiohttp.ClientError):  # It may have refused an earlier message.
            for message in [*messages, ""]:
                await (socket.send_str if isinstance(message, str) else socket.send_bytes)(message)
        entries = [(wire.decode if is_binary else json.loads)(each.data) async for each in socket]
    return 200 if entries[-1] == {"end": True} else entries[-1]["error"]["status"]


@pytest.mark.parametrize("is_binary", [False, True], ids=["a browser's", "the client's"])
async def test_no_websocket_message_is_a_500_or_a_hang(uploads, is_binary):
    seen, texts = set(), damaged(json_texts.map(str.encode)).map(lambda each: each.decode(errors="replace"))
    anything = texts | damaged(values.map(msgpack.packb)) | contents
    triples = st.tuples(
        st.lists(plain_values, max_size=1), st.dictionaries(plain_values, values, max_size=1), plain_values
    )
    usual = st.just(msgpack.packb([[], {}, "values"]) if is_binary else "{}")
    firsts = st.integers(0, 3).flatmap(lambda draw: usual if draw else anything | triples.map(msgpack.packb))

    @seeded
    @given(st.sampled_from([*(f"live_{name}" for name in UPLOADS), "mixed"]), firsts, st.lists(anything, max_size=2))
    def check(wait, name, first, items):
        seen.add(got := wait(converse(uploads, name, [first, *items], is_binary)))
        assert got < 500

    await on_this_loop(check)
    assert seen >= {200, 400, 422}


COUNTING = """
from collections.abc import AsyncIterator
import aiodag

@aiodag.flow
async def count(chunks: AsyncIterator[bytes]):
    async for chunk in chunks:
        yield len(chunk)
"""


def framed(opcode, data, is_last=True):
    """Its mask is 0, and it is not checked, so a test can break the protocol's rules."""
    size = bytes([128 | len(data)]) if len(data) < 126 else struct.pack("!BH", 128 | 126, len(data))
    return bytes([128 * is_last | opcode]) + size + bytes(4) + data


@pytest.mark.slow
async def test_no_websocket_frames_hang_the_command_or_log_an_error(tmp_path):
    """`aiodag serve` has code of its own for fragments, and for messages that grow past the limit."""
    (tmp_path / "app.py").write_text(COUNTING)
    data = st.sampled_from([b"", b"{}", b"\xff", b"a" * 150, b"a" * 600])
    fragmented = st.lists(data, min_size=1, max_size=3).map(
        lambda parts: b"".join(framed(0 if at else 2, each, at == len(parts) - 1) for at, each in enumerate(parts))
    )
    odd = st.builds(framed, st.sampled_from([0, 1, 2, 3, 8, 9, 10]), data, st.booleans())
    seen = set()

    async def exchange(pieces):
        async with connection(url, handshake("/graphs/count")) as (reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(framed(1, b"{}") + b"".join(pieces) + framed(1, b""))
            reply = b""
            with contextlib.suppress(ConnectionError, TimeoutError):
                # Damage can leave a frame unfinished. The client then just leaves.
                async with asyncio.timeout(0.1):
                    while not (b'{"e' in reply or reply[-4:-3] == b"\x88") and (more := await reader.read(4096)):
                        reply += more
        return re.findall(rb'"end"|"status":\d+', reply)

    @seeded
    @given(st.lists(fragmented | damaged(odd | fragmented), max_size=3))
    def check(wait, pieces):
        seen.update(wait(exchange(pieces)))

    with serve_command("app.py:count", "--max-body-bytes=400", log=(log := tmp_path / "log"), cwd=tmp_path) as (_, url):
        await on_this_loop(check)
        async with session_with(url) as http:

            async def is_idle():
                return (await stats(http, "count"))["inflight"] == 0

            await until(is_idle)
    assert seen >= {b'"end"', b'"status":413'}
    assert not [each for each in seen if b":5" in each]
    assert "Traceback" not in log.read_text()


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
