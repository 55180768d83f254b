"""Live input over HTTP: WebSockets, raw bodies that are still arriving, and the Python clients."""

import asyncio
import contextlib
import io
import itertools
import json
import queue
import signal

import psutil
import pytest
from PIL import Image
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedOK, InvalidStatus

import aiodag
from aiodag.client import Client, SyncClient
from tests.service.media_graphs import all_graphs, picture
from tests.service.serving import WAYS, app_of, connection, read_reply, serve_command, serving, session_with, stats
from tests.support import PATIENCE, ROOT, until

MB = 1 << 20
TARGET = "tests.service.media_graphs:served"
END = {"end": True}


@pytest.fixture(scope="module", params=[*WAYS, "aiodag serve --workers 2"])
async def server(request, tmp_path_factory):
    if request.param in WAYS:
        async with serving(app_of(request.param, all_graphs(), launcher="inline", max_body_bytes=MB)) as served:
            yield served
        return
    log = tmp_path_factory.mktemp("live") / "log"
    with serve_command(TARGET, "--workers=2", f"--max-body-bytes={MB}", log=log, cwd=ROOT) as (_, url):
        async with session_with(url) as session:
            yield session, url
    assert "Traceback" not in log.read_text()


@pytest.fixture
def url(server):
    return server[1]


@contextlib.asynccontextmanager
async def opened(url, name, first=None, **options):
    address = f"ws{url.removeprefix('http')}/graphs/{name}"
    async with asyncio.timeout(PATIENCE), connect(address, proxy=None, compression=None, **options) as socket:
        if first is not None:
            await socket.send(json.dumps(first))
        yield socket


async def received(socket):
    message = await socket.recv()
    return message if isinstance(message, bytes) else json.loads(message)


async def problem(socket):
    """The error that ends the request, after which the server closes."""
    while not (isinstance(message := await received(socket), dict) and "error" in message):
        assert message != END
    await socket.wait_closed()
    return message["error"]["status"], message["error"]["detail"]


async def test_each_result_comes_before_the_next_item_is_sent(url):
    async with opened(url, "upper", {"suffix": "!"}) as socket:
        for chunk in (b"one", b"", b"\xff" * 200_000):
            await socket.send(chunk)
            assert await received(socket) == chunk.upper() + b"!"
        await socket.send("")
        assert await received(socket) == END
        with pytest.raises(ConnectionClosedOK):
            await socket.recv()


@pytest.mark.parametrize(
    ("name", "first", "messages", "items"),
    [
        ("double", {}, ['{"value": 2}', '{"value": "3"}', ""], [4, 6]),
        ("double", {}, [""], []),
        ("double", {"readings": [{"value": 5}]}, [], [10]),
        ("shout?mark=.", {}, ['"é"', '""', ""], ["É.", "."]),
        ("measure", {}, [b"abc", b"de", ""], [5]),
        ("urgency", {}, [], ["0"]),
    ],
)
async def test_other_items_are_json(url, name, first, messages, items):
    async with opened(url, name, first) as socket:
        for message in messages:
            await socket.send(message)
        assert [json.loads(each) async for each in socket] == [*({"item": each} for each in items), END]


async def test_images_are_items_too(url):
    async with opened(url, "video", {}) as socket:
        await socket.send(picture("JPEG"))
        assert Image.open(io.BytesIO(await received(socket))).getpixel((39, 0))[0] > 200


@pytest.mark.parametrize(
    ("name", "messages", "expected", "cause"),
    [
        ("upper", [b"audio"], 400, "first message must be text"),
        ("upper", [""], 400, "first message must be a JSON object"),
        ("upper", ["{"], 400, "JSON"),
        ("upper", ['{"sufix": "!"}'], 422, "did you mean 'suffix'"),
        ("upper", ["{}", b"a", '"b"'], 422, "audio, item 2: this input takes bytes in binary"),
        ("upper", ["{}", bytes(MB + 1)], 413, f"limit of {MB} bytes"),
        ("upper", ["{}", [bytes(MB // 2)] * 3], 413, f"limit of {MB} bytes"),
        ("double", ["{}", b"a"], 422, "takes JSON in text messages"),
        ("double", ["{}", '{"value": "x"}'], 422, "readings, item 1.value: Input should be a valid integer"),
        ("double", ["{}", "[" * 200 + "]" * 200], 400, "100 levels"),
        ("shout", ["{}", "hello"], 400, "words, item 1: the message"),
        ("video", ["{}", b"text"], 422, "not an image"),
    ],
)
async def test_a_wrong_message_gets_a_problem_that_names_its_cause(url, name, messages, expected, cause):
    async with opened(url, name) as socket:
        for message in messages:
            await socket.send(message)
        status, detail = await problem(socket)
    assert (status, cause in detail) == (expected, True), detail


@pytest.mark.parametrize("leave", [lambda socket: socket.close(), lambda socket: socket.transport.abort()])
async def test_leaving_early_cancels_the_request(url, journal, leave):
    async with opened(url, "measure", {"journal": str(journal.path)}) as socket:
        await socket.send(b"abc")
        await journal.sees("read 3")
        await (leave(socket) or asyncio.sleep(0))
        await journal.sees("cancelled")


async def test_a_deadline_holds_for_a_socket(url):
    async with opened(url, "upper", {}, additional_headers={"request-timeout": "0.05"}) as socket:
        assert (await problem(socket))[0] == 504


async def test_many_sockets_each_keep_their_order(url):
    async def talk(number):
        chunks = [b"%d %d" % (number, at) for at in range(30)]
        async with opened(url, "upper", {}) as socket:
            for chunk in [*chunks, ""]:
                await socket.send(chunk)
            assert [each async for each in socket][:-1] == chunks

    await asyncio.gather(*map(talk, range(20)))


async def test_a_raw_body_is_read_while_it_arrives(url, journal):
    head = f"POST /graphs/measure?journal={journal.path} HTTP/1.1\r\nhost: a\r\ncontent-type: audio/wav\r\n"
    async with connection(url, f"{head}content-length: 5\r\n\r\nabc".encode()) as (reader, writer):
        await journal.sees("read 3")
        writer.write(b"de")
        assert await read_reply(reader) == (200, 5)
        writer.write(f"{head}transfer-encoding: chunked\r\n\r\n4\r\nabcd\r\n".encode())
        await journal.sees("read 4")
    await journal.sees("cancelled")


async def test_an_image_beside_it_does_not_hold_a_raw_body_back(url, journal):
    head = f"POST /graphs/dubbed?journal={journal.path} HTTP/1.1\r\nhost: a\r\ncontent-type: audio/wav\r\n"
    async with connection(url, f"{head}content-length: 5\r\n\r\nabc".encode()):
        await journal.sees("abc")


async def test_a_socket_counts_in_the_budget_as_the_items_that_it_has_sent():
    app = app_of("create_app", {"upper": all_graphs()["upper"]}, launcher="inline", max_queued_bytes=MB)
    async with serving(app) as (_, url), contextlib.AsyncExitStack() as sockets:
        for _ in range(10):
            await (socket := await sockets.enter_async_context(opened(url, "upper", {}))).send(bytes(100_000))
            assert await received(socket) == bytes(100_000)
        await socket.send(bytes(100_000))
        assert (await problem(socket))[0] == 429


async def test_in_a_whole_body_a_list_stands_for_the_stream(http):
    for options, expected in [
        ({"json": {"audio": ["YWI=", "Yw=="]}}, 3),
        ({"data": b"abcd"}, 4),
        ({"data": b""}, 0),
        ({"data": bytes(MB // 2), "compress": "gzip"}, MB // 2),
    ]:
        async with http.post("/graphs/measure", **options) as response:
            assert await response.json() == expected
    async with http.post("/graphs/double", json={"readings": [{"value": 1}, {}]}) as response:
        assert (response.status, (await response.json())["errors"][0]["field"]) == (422, "readings.1.value")


async def test_the_client_streams_both_ways_and_closes_its_iterable(url, journal):
    answered, closed = asyncio.Queue(), []

    async def microphone():
        try:
            for number in itertools.count():
                yield b"a%d" % number
                await answered.get()
        finally:
            closed.append(True)

    async with Client(url) as client:
        async with contextlib.aclosing(client.stream("upper", audio=microphone(), suffix="!")) as results:
            for number in range(3):
                assert await anext(results) == b"A%d!" % number
                answered.put_nowait(None)
        assert closed
        assert await client.execute("shout", iter("ab"), mark="?") == ["A?", "B?"]
        assert await client.execute("measure", audio=(b"ab" for _ in range(500))) == 1000
        for name, error, cause in [("measure", aiodag.InvalidInputError, "item 1"), ("x", aiodag.GraphError, "'x'")]:
            with pytest.raises(error, match=cause):
                await client.execute(name, audio=iter([1]))
        with pytest.raises(aiodag.InvalidInputError, match="audio: it is a stream, so give a list"):
            await client.execute("measure", audio=b"abc")
        with pytest.raises(aiodag.InvalidInputError, match="live inputs: none"):
            await client.execute("same", data=iter([b"a"]))

        async def broken():
            yield b"abc"
            await journal.sees("read 3")
            raise OSError("unplugged")

        with pytest.raises(OSError, match="unplugged"):
            await client.execute("measure", audio=broken(), journal=str(journal.path))
        await journal.sees("cancelled")


async def test_the_client_without_a_loop(url, journal):
    def talk():
        words = queue.SimpleQueue()
        with SyncClient(url) as client:
            assert client.execute("same", data=b"a") == b"a"
            assert list(client.stream("halves", data=b"ab")) == [b"a", b"b"]
            aiodag.priority.set(-3)
            assert client.execute("urgency") == "-3"
            results = client.stream("shout", words=iter(words.get, None))
            for word in "ab":  # The iterable blocks until each result has come.
                words.put(word)
                assert next(results) == word.upper() + "!"
            words.put(None)
            assert list(results) == []
            with pytest.raises(aiodag.InvalidInputError, match="missing"):
                client.execute("same")
        with pytest.raises(aiodag.ClosedError):
            client.execute("same", data=b"a")
        with SyncClient(url, timeout=0.05) as client, pytest.raises(TimeoutError):
            client.execute("measure", audio=[], journal=str(journal.path), waits=True)

    await asyncio.to_thread(talk)


async def test_a_silent_client_gets_408_and_a_full_queue_429(journal):
    settings = {"launcher": "inline", "body_timeout": 0.1, "max_inflight": 1, "max_queued": 0}
    async with serving(app_of("create_app", all_graphs(), **settings)) as (http, url):
        for first in (None, {"journal": str(journal.path)}):
            async with opened(url, "measure", first) as socket:
                assert await problem(socket) == (408, "the client sent nothing for 0.1 s, and had not ended its input")
        await journal.sees("cancelled")
        body = {"audio": [], "journal": str(journal.path), "waits": True}
        async with Client(url, retry_budget=PATIENCE) as client:
            first = asyncio.create_task(client.execute("measure", **body))
            await until(lambda: journal.entries.count("started") == 2)
            async with opened(url, "measure", {}) as socket:
                assert (await problem(socket))[0] == 429
            retried = asyncio.create_task(client.execute("measure", audio=iter([b"a", b"b"])))

            async def was_refused_too():
                async with http.get("/metrics") as response:
                    return any(
                        '"overloaded"' in line and float(line.split()[-1]) >= 2
                        for line in (await response.text()).splitlines()
                    )

            await until(was_refused_too)
            journal.write("go")
            assert (await first, await retried) == (0, 2)


async def test_a_handshake_needs_the_key_and_an_allowed_origin():
    key, allowed = "the key", "https://app.example"
    for way in WAYS:
        app = app_of(
            way, {"shout": all_graphs()["shout"]}, api_key=key, **{"cors_origins": [allowed]} if way == WAYS[0] else {}
        )
        async with serving(app) as (_, url):
            with_key = {"additional_headers": {"x-api-key": key}}
            for name, options, expected in [
                ("shout", {}, 401),
                ("shout", {"subprotocols": ["aiodag", f"aiodag.key.{b'wrong'.hex()}"]}, 401),
                ("shout", {"subprotocols": ["aiodag", f"aiodag.key.{key.encode().hex()}"]}, 101),
                ("absent", with_key, 404),
                ("shout", with_key | {"origin": url}, 101),
                ("shout", with_key | {"origin": allowed}, 101 if way == WAYS[0] else 403),
                ("shout", with_key | {"origin": "https://other.example"}, 403),
                ("shout", with_key | {"origin": "null"}, 403),
            ]:
                try:
                    async with opened(url, name, **options) as socket:
                        status = socket.response.status_code
                except InvalidStatus as refusal:
                    status = refusal.response.status_code
                assert status == expected, options
            async with Client(url, "wrong") as client:
                with pytest.raises(PermissionError, match="API key"):
                    await client.execute("shout", words=iter("a"))


async def test_a_quick_sender_is_slowed_a_vanished_one_is_cancelled_and_a_drain_waits(tmp_path, journal):
    async def flood(socket):
        """It ends when the connection has taken nothing for a while. That can only make the test more lenient."""
        for sent in range(2000):
            try:
                await asyncio.wait_for(socket.send(bytes(100_000)), 0.3)
            except TimeoutError:
                return sent * 100_000
        raise AssertionError("200 MB were taken although the graph read nothing")

    with serve_command(TARGET, "--launcher=local", log=tmp_path / "log", cwd=ROOT) as (child, url):
        before = psutil.Process(child.pid).memory_info().rss
        async with opened(url, "measure", {"journal": str(journal.path), "waits": True}) as socket:
            await journal.sees("started")
            assert await flood(socket) < 40 * MB
            assert psutil.Process(child.pid).memory_info().rss - before < 40 * MB
            socket.transport.abort()
            await journal.sees("cancelled")
        async with opened(url, "upper", {}) as socket, session_with(url) as http:
            await socket.send(b"a")
            assert await received(socket) == b"A"
            assert (await stats(http, "upper"))["inflight"] == 1
            child.send_signal(signal.SIGTERM)

            async def is_draining():
                with contextlib.suppress(OSError):
                    async with http.get("/readyz") as response:
                        return response.status == 503
                return True

            await until(is_draining)
            for message in (b"b", ""):
                await socket.send(message)
            assert [await received(socket), await received(socket)] == [b"B", END]
        await until(lambda: child.poll() is not None)
    assert "Traceback" not in (tmp_path / "log").read_text()
