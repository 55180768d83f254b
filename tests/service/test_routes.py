"""Bodies, replies and problems, as an HTTP client sees them."""

import asyncio
import base64
import io
import json

import aiohttp
import msgpack
import pytest

from tests.service.serving import stats, status
from tests.support import until

RAW = "application/octet-stream"


async def post(http, name, **options):
    async with http.post(f"/graphs/{name}", **options) as response:
        return response.status, await response.json(content_type=None)


async def events(http, name, body):
    async with http.post(f"/graphs/{name}", json=body) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-cache", "no")
        blocks = (await response.text()).removesuffix("\n\n").split("\n\n")
    fields = [dict(line.split(": ", 1) for line in block.splitlines()) for block in blocks]
    return [(each.get("event", "item"), json.loads(each["data"])) for each in fields]


async def load(http, name):
    figures = await stats(http, name)
    return figures["inflight"], figures["queued"]


async def load_becomes(http, name, expected):
    async def reached():
        return await load(http, name) == expected

    await until(reached)


@pytest.mark.parametrize(
    ("name", "body", "result"),
    [
        ("repeat", {"text": "ab"}, "abab"),
        ("repeat", {"text": "é", "times": "3"}, "ééé"),
        ("repeat?times=1", {"text": "ab"}, "ab"),
        ("positional", ["a", 3], "aaa"),
        ("echo", {"any": [1, None]}, {"any": [1, None]}),
        ("echo", [1, 2], [1, 2]),
        ("summarize", {"title": "t", "scan": base64.encodebytes(bytes(100)).decode()}, {"title": "t", "size": 100}),
        ("double", {"array": [[1, 2], [3, 4]]}, {"dtype": "int16", "doubled": [[2, 4], [6, 8]]}),
    ],
)
async def test_json_becomes_the_arguments_and_the_result_becomes_json(http, name, body, result):
    assert await post(http, name, json=body) == (200, result)


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "Application/JSON; charset=utf-8"])
@pytest.mark.parametrize("body", [b'{"text": "\xc3\xa9"}', b'\xef\xbb\xbf{\r\n"text": "\xc3\xa9"\r\n}\r\n'])
async def test_a_body_as_people_send_it_reads_like_a_clean_one(http, content_type, body):
    headers = {"content-type": content_type} if content_type else {}
    assert await post(http, "repeat", data=body, headers=headers, skip_auto_headers=["content-type"]) == (200, "éé")


@pytest.mark.parametrize(
    ("name", "body", "headers", "status", "detail"),
    [
        ("repeat", b"{'text': 1}", {}, 400, "cannot be read as JSON"),
        ("repeat", '{"text": "a"}'.encode("utf-16"), {}, 400, "not UTF-8"),
        ("echo", b"", {}, 400, "empty"),
        ("echo", b"[" * 100_000, {}, 400, "nested too deeply"),
        ("echo", b"\xc1", {"content-type": "application/msgpack"}, 400, "MessagePack"),
        ("echo", b"1", {"request-timeout": "soon"}, 400, "Request-Timeout"),
        ("absent", b"1", {}, 404, "no graph named 'absent'"),
        ("echo", b"1", {"accept": RAW}, 406, "int, not bytes"),
        ("echo", b"1", {"content-type": "text/csv"}, 415, "text/csv"),
        ("echo", b"1", {"content-encoding": "br"}, 415, "br"),
        ("echo", b"12", {"content-encoding": "gzip"}, 400, "gzip"),
        ("repeat", b"1", {"content-type": RAW}, 415, "bytes"),
        ("repeat", b"1", {}, 422, "object of keywords"),
        ("repeat", b"{}", {}, 422, "missing argument 'text'"),
        ("repeat", b'{"text": "a", "tims": 1}', {}, 422, "unknown argument 'tims'"),
        ("repeat", b'{"text": "a", "times": -1}', {}, 422, "times: Input should be greater"),
        ("positional", b'["a", "b"]', {}, 422, "inp[1]: Input should be a valid integer"),
        ("summarize", b'{"title": "t", "parts": [{"title": "u", "scan": "!"}]}', {}, 422, "parts.0.scan"),
        ("double", b'{"array": [[1], [2, 3]]}', {}, 422, "equal lengths"),
        ("double", b'{"array": [1.5]}', {}, 422, "int16"),
        ("fail", b'"input"', {}, 422, "secret input"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_bad_input_gets_a_problem_that_names_the_cause(http, name, body, headers, status, detail):
    async with http.post(f"/graphs/{name}", data=body, headers={"content-type": "application/json"} | headers) as reply:
        problem = await reply.json(content_type="application/problem+json")
    assert reply.status == problem["status"] == status
    assert detail in problem["detail"]


@pytest.mark.parametrize(
    "dtype, shape, data", [("|O8", [1], bytes(8)), ("<f4", [3], bytes(4)), ("<f3", [0], b""), ("<U1", [1], b"\xff" * 4)]
)
async def test_a_malformed_array_is_refused(http, dtype, shape, data):
    body = msgpack.packb(msgpack.ExtType(1, msgpack.packb([dtype, shape, data])))
    assert (await post(http, "echo", data=body, headers={"content-type": "application/msgpack"}))[0] == 400


@pytest.mark.parametrize(
    "value",
    [
        msgpack.ExtType(2, msgpack.packb(["bfloat16", [1], bytes(2)])),
        msgpack.ExtType(1, msgpack.packb(["<c8", [1], bytes(8)])),
        [msgpack.ExtType(2, msgpack.packb(["complex32", [1], bytes(4)]))],
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
async def test_an_array_that_cannot_become_the_annotated_type_is_invalid_input(http, value):
    body = msgpack.packb({"array": value})
    assert (await post(http, "double", data=body, headers={"content-type": "application/msgpack"}))[0] == 422


@pytest.mark.parametrize("chunked", [None, True])
async def test_a_body_past_the_limit_is_refused(http, chunked):
    assert (await post(http, "cut", data=io.BytesIO(bytes((8 << 20) + 1)), chunked=chunked))[0] == 413


@pytest.mark.parametrize("how", ["bug", "timeout", "unencodable"])
async def test_a_failure_is_in_the_log_and_not_in_the_reply(http, caplog, how):
    status, problem = await post(http, "fail", json=how)
    assert status == 500
    assert "secret" not in json.dumps(problem)
    assert problem["request_id"] in caplog.text
    assert "Traceback" in caplog.text


@pytest.mark.parametrize(("how", "status"), [("overloaded", 429), ("closed", 503)])
async def test_a_methods_own_refusal_does_not_pass_for_the_servers(http, caplog, how, status):
    async with http.post("/graphs/fail", json=how) as response:
        assert (response.status, response.headers["x-should-retry"]) == (status, "false")
        assert "retry-after" not in response.headers
        assert "secret" not in await response.text()
    assert f"secret {how}" in caplog.text


async def test_msgpack_goes_both_ways(http):
    value = {"bytes": b"\x00\xff", "list": [1.5]}
    headers = {"content-type": "application/msgpack"}
    async with http.post("/graphs/echo", data=msgpack.packb(value), headers=headers) as response:
        assert msgpack.unpackb(await response.read()) == value


async def test_raw_bytes_go_both_ways(http):
    async with http.post("/graphs/cut", data=b"abcde", headers={"content-type": "image/png", "accept": RAW}) as reply:
        assert await reply.read() == b"abcde"
    headers = {"content-type": RAW, "accept": "application/json;q=0.5, application/jsonl"}
    async with http.post("/graphs/cut?size=3", data=b"abcde", headers=headers) as response:
        assert await response.text() == '"YWJj"\n"ZGU="\n'


@pytest.mark.parametrize("accept", [RAW, "application/jsonl"])
async def test_a_late_failure_breaks_a_stream_that_has_no_end_mark(http, accept):
    async with http.post("/graphs/cut?fail=true", data=b"abcde", headers={"accept": accept}) as response:
        assert response.status == 200
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_items_arrive_as_the_text_that_they_were(http):
    items = ["a\n\nevent: end\r\ndata: b", "<script>", "\u2028\x85", None, ""]
    assert await events(http, "items", {"items": items}) == [*(("item", each) for each in items), ("end", None)]


async def test_a_stream_that_fails_early_late_or_yields_nothing(http):
    assert (await post(http, "items", json={"items": [], "fail": True}))[0] == 500
    *items, (kind, problem) = await events(http, "items", {"items": [1, 2, 3], "fail": True})
    assert (items, kind, problem["status"]) == ([("item", 1), ("item", 2), ("item", 3)], "error", 500)
    assert await events(http, "items", {"items": []}) == [("end", None)]


@pytest.mark.parametrize("pause", [0, 3600], ids=["flowing", "silent"])
async def test_a_disconnect_closes_the_generator_and_frees_its_place(http, journal, pause):
    async with http.post("/graphs/endless", json={"journal": str(journal.path), "pause": pause}) as response:
        for _ in range(4):
            await response.content.readline()
        response.close()
    await journal.sees("closed")
    await load_becomes(http, "endless", (0, 0))


async def test_a_disconnect_cancels_a_request_that_runs_or_is_queued(http, journal):
    requests = []
    for expected in [(1, 0), (2, 0), (2, 1)]:
        requests.append(asyncio.create_task(post(http, "wait", json=str(journal.path))))
        await load_becomes(http, "wait", expected)
    for expected in [(2, 0), (1, 0), (0, 0)]:
        requests.pop().cancel()
        await load_becomes(http, "wait", expected)
    assert sorted(journal.entries) == ["ended", "ended", "started", "started"]


async def test_a_burst_past_the_queue_is_refused_at_once(http, journal):
    async def send():
        async with http.post("/graphs/wait", json=str(journal.path)) as response:
            return response.status, response.headers.get("retry-after")

    requests = [asyncio.create_task(send()) for _ in range(100)]
    await until(lambda: sum(each.done() for each in requests) == 90)
    for path in ("/graphs/wait", "/v2/models/wait/infer", "/v2/models/wait/generate"):
        assert await status(http.post(path, data=b"it is refused unread", headers={"request-priority": "0"})) == 429
    assert await status(http.post("/v2/models/wait/generate", json={"text_input": "it might have been urgent"})) == 429
    journal.write("go")
    assert sorted(await asyncio.gather(*requests)) == [(200, None)] * 10 + [(429, "1")] * 90


async def test_a_deadline_gives_504_and_cancels(http, journal):
    assert (await post(http, "wait", json=str(journal.path), headers={"request-timeout": "0.05"}))[0] == 504
    await load_becomes(http, "wait", (0, 0))
    body = {"journal": str(journal.path), "pause": 3600}
    async with http.post("/graphs/endless", json=body, headers={"request-timeout": "1"}) as response:
        assert '"status":504' in await response.text()
    await journal.sees("closed")


async def test_graphs_are_described(http):
    for path in ("/healthz", "/readyz", "/docs"):
        async with http.get(path) as response:
            assert response.status == 200
    async with http.get("/graphs") as listing, http.get("/openapi.json") as document:
        described = {each["name"]: each for each in (await listing.json())["graphs"]}
        paths = (await document.json())["paths"]
    schema = paths["/graphs/repeat"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema == described["repeat"]["input_schema"]
    assert schema["properties"]["times"] == {"type": "integer", "minimum": 0, "default": 2}
    assert described["summarize"]["output_schema"]["required"] == ["title", "size"]
    assert "Worker.cut(inp.data" in described["cut"]["plan"]
