"""Each limit on a request, from just inside it and just past it."""

import asyncio
import gzip
import io
import json
import random
import resource
import urllib.error
import urllib.request

import msgpack
import psutil
import pytest

from tests.service.graphs import limited
from tests.service.serving import (
    WAYS,
    app_of,
    connection,
    post_head,
    read_reply,
    serve_command,
    serving,
    session_with,
    status,
)
from tests.support import PATIENCE, ROOT, until

MB = 1 << 20
MSGPACK = {"content-type": "application/msgpack", "accept": "application/json"}
RAW = {"content-type": "application/octet-stream"}
GZIP = {"content-encoding": "gzip"}


@pytest.fixture(scope="module", params=WAYS)
async def server(request):
    limits = {"max_nesting": 8, "max_tensor_bytes": 64, "max_queued_bytes": MB, "stall_timeout": 0.2}
    async with serving(app_of(request.param, limited, launcher="inline", **limits)) as served:
        yield served


async def answer(request):
    async with request as response:
        return response.status, await response.text()


def nested(levels):
    value = "[{" * 9  # Brackets in a string are no levels.
    for level in range(levels):
        value = [0, value] if level % 2 else {"a": value}
    return value


def array(shape, data=b"", dtype="|u1"):
    return msgpack.ExtType(1, msgpack.packb([dtype, shape, data]))


def infer(http, name, tensor, binary=b""):
    head = json.dumps({"inputs": [{"name": "a", **tensor}]}).encode()
    headers = {"inference-header-content-length": str(len(head))}
    return http.post(f"/v2/models/{name}/infer", data=head + binary, headers=headers)


@pytest.mark.parametrize(("levels", "expected"), [(8, 200), (9, 400)])
async def test_nesting(http, levels, expected):
    value = nested(levels)
    for request in (
        http.post("/graphs/echo", json=value),
        http.post("/graphs/echo", data=msgpack.packb(value), headers=MSGPACK),
        http.post("/v2/models/echo/generate", json={"text_input": nested(levels - 1)}),
        http.post("/graphs/repeat", json={"text": ""}, params={"times": json.dumps(value) if levels > 8 else "1"}),
    ):
        got, text = await answer(request)
        assert (got, "the limit is 8 levels" in text) == (expected, expected == 400)


@pytest.mark.parametrize(("size", "expected"), [(32, 200), (33, 413)])
async def test_tensor_size(http, size, expected):
    tensor = {"datatype": "INT16", "shape": [size]}
    for request in (
        http.post("/graphs/double", json={"array": [0] * size}),
        http.post("/graphs/echo", data=msgpack.packb(array([size], bytes(2 * size), "<i2")), headers=MSGPACK),
        infer(http, "echo", tensor | {"data": [0] * size}),
        infer(http, "echo", tensor | {"parameters": {"binary_data_size": 2 * size}}, bytes(2 * size)),
    ):
        got, text = await answer(request)
        assert (got, "66 bytes is larger than the limit of 64" in text) == (expected, expected == 413)


async def test_shapes_that_take_no_bytes_cannot_ask_for_endless_lists(http):
    assert await answer(http.post("/graphs/echo", data=msgpack.packb(array([2, 0])), headers=MSGPACK)) == (
        200,
        "[[],[]]",
    )
    for value in (array([2**39, 0]), [array([2**19, 0])] * 1000):
        got, text = await answer(http.post("/graphs/echo", data=msgpack.packb(value), headers=MSGPACK))
        assert (got, "more rows than elements" in text) == (400, True)


async def test_large_bodies_share_a_budget_until_they_are_answered(http, journal):
    large = random.Random(0).randbytes(600_000)
    waiting = asyncio.create_task(answer(http.post(f"/graphs/hold?journal={journal.path}", data=large, headers=RAW)))
    await journal.sees("started")
    async with http.post("/graphs/hold", data=gzip.compress(bytes(600_000)), headers=RAW | GZIP) as response:
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert f"limit of {MB} bytes" in await response.text()
    assert await answer(http.post("/graphs/hold", data=bytes(60_000), headers=RAW)) == (200, "60000")
    journal.write("go")
    assert await waiting == (200, "600000")
    for body in (large, bytes(MB)):
        assert await status(http.post("/graphs/hold", data=gzip.compress(body), headers=RAW | GZIP)) == 200
    assert await status(http.post("/graphs/hold", data=gzip.compress(bytes(MB + 1)), headers=RAW | GZIP)) == 413


async def test_a_body_counts_as_it_arrives_and_not_once_its_client_has_left(server):
    async def is_answered_with(expected):
        """It only announces its body, and so takes none of the budget."""
        head = post_head("/v2/models/echo/infer", 600_000).removesuffix(b"\r\n") + b"expect: 100-continue\r\n\r\n"
        async with connection(server[1], head) as (reader, _):
            return int((await reader.readline()).split()[1]) == expected

    async with connection(server[1], post_head("/graphs/echo", MB)) as (_, writer):
        assert await is_answered_with(100)
        writer.write(bytes(600_000))
        await until(lambda: is_answered_with(429))
    await until(lambda: is_answered_with(100))


@pytest.mark.parametrize("cut", [slice(0), slice(-1), slice(-9)])
async def test_a_compressed_body_that_is_cut_short_is_refused(http, cut):
    body = gzip.compress(bytes(MB // 2))[cut]
    got, text = await answer(http.post("/graphs/hold", data=body, headers=RAW | GZIP))
    assert (got, "cut short" in text) == (400, True)


@pytest.mark.parametrize("way", WAYS)
async def test_a_body_that_stops_or_trickles_gets_408(way):
    async def trickle(writer):
        while not writer.is_closing():
            writer.write(b" ")
            await asyncio.sleep(0.01)

    async with (
        serving(app_of(way, {"echo": limited["echo"]}, launcher="inline", body_timeout=0.2)) as (_, url),
        connection(url, post_head("/graphs/echo", 10)) as (silent, _),
        connection(url, post_head("/v2/models/echo/infer", MB)) as (slow, writer),
    ):
        trickling = asyncio.create_task(trickle(writer))
        assert await read_reply(slow) == (408, {"error": "the body did not arrive within 0.2 s"})
        trickling.cancel()
        assert (await read_reply(silent))[0] == 408
        assert await silent.read() == b""


async def test_a_stream_whose_reader_stalls_is_cancelled_and_says_so(http, journal):
    async with http.post("/graphs/endless", json={"journal": str(journal.path)}) as response:
        await journal.sees("closed")
        last = (await response.text()).split("\n\n")[-2]
    assert last.startswith("event: error")
    assert "the stream was not read for 0.2 s" in last


async def test_a_slow_producer_is_no_stall(http, journal):
    body = {"journal": str(journal.path), "pause": 0.5}
    async with http.post("/graphs/endless", json=body) as response:
        assert all([(await response.content.readuntil(b"\n\n")).startswith(b"data: ") for _ in range(3)])
    await journal.sees("closed")


@pytest.mark.slow
async def test_the_command_limits_headers_and_connections_that_stall(tmp_path, journal):
    def head(size):
        return b"GET /healthz HTTP/1.1\r\nhost: test\r\npadding: " + b"x" * size

    async def ends(reader):
        async with asyncio.timeout(PATIENCE):
            return await reader.read() == b""

    flags = ("--launcher=inline", "--body-timeout=1", "--stall-timeout=0.5", "--max-body-bytes=1000")
    with serve_command("tests.service.graphs:served", *flags, log=tmp_path / "log", cwd=ROOT) as (child, url):
        for sent, expected in [
            (head(60_000) + b"\r\n\r\n", 200),
            (head(66_000) + b"\r\n\r\n", 431),
            (head(66_000), 431),
            (b"not HTTP\r\n\r\n", 400),
        ]:
            async with connection(url, sent) as (reader, _):
                assert (await read_reply(reader))[0] == expected

        # urllib sends all of its body before it reads, and asks for the connection to be closed afterwards.
        with pytest.raises(urllib.error.HTTPError, match="413") as refusal:
            urllib.request.urlopen(f"{url}/graphs/echo", bytes(32 * MB))
        refusal.value.close()

        huge_reply = json.dumps({"text": "x", "times": 32 * MB}).encode()
        async with (
            connection(url) as (silent, _),
            connection(url, head(10)) as (unfinished, _),
            connection(url, post_head("/graphs/echo", MB)) as (refused, writer),
            connection(url, post_head("/graphs/repeat", len(huge_reply)) + huge_reply),
        ):
            assert (await read_reply(refused))[0] == 413
            writer.write(b"a part of the body")
            assert (await read_reply(unfinished))[1]["detail"] == "the headers did not arrive within 1 s"
            assert [await ends(each) for each in (silent, unfinished, refused)] == [True] * 3
            server = psutil.Process(child.pid)
            await until(lambda: [each.status for each in server.net_connections("tcp")] == ["LISTEN"])


@pytest.mark.slow
async def test_a_flood_is_refused_under_a_memory_cap_far_below_its_size(tmp_path, journal):
    """Some 5 GB, once inflated, meet a server that may grow by 256 MB."""
    flags = (f"--max-body-bytes={8 * MB}", f"--max-queued-bytes={32 * MB}", "--launcher=local")
    body, bomb = bytes(8 * MB), gzip.compress(bytes(128 * MB), 1)
    with serve_command("tests.service.graphs:limited", *flags, log=tmp_path / "log", cwd=ROOT) as (child, url):
        server = psutil.Process(child.pid)
        server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + 256 * MB,) * 2)
        async with session_with(url) as http:

            def send(data, headers=RAW, **options):
                path = f"/graphs/hold?journal={journal.path}"
                return status(http.post(path, data=io.BytesIO(data), headers=headers, **options))

            assert set(await asyncio.gather(*(send(bomb, RAW | GZIP) for _ in range(32)))) <= {413, 429}
            assert await send(bytes(512 * MB), chunked=True) == 413
            assert await send(b"[" * (8 * MB), {"content-type": "application/json"}) == 400
            assert await send(b"\xdd\x7f\xff\xff\xff" * 100, MSGPACK) == 400
            assert await send(msgpack.packb(array([2**39, 0])), MSGPACK) == 400

            flood = [asyncio.create_task(send(body, chunked=each % 2 == 1 or None)) for each in range(64)]
            await until(lambda: sum(each.done() for each in flood) + journal.entries.count("started") == 64)
            assert await status(http.post("/graphs/echo", json=1)) == 200
            journal.write("go")
            statuses = await asyncio.gather(*flood)
        assert 1 <= statuses.count(200) <= 4
        assert set(statuses) == {200, 429}
    assert "MemoryError" not in (tmp_path / "log").read_text()
