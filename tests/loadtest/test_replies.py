"""What counts as an item, and what as a failure, in each kind of stream."""

import asyncio
import json
import time

import pytest

from aiodag_loadtest.generator import Generator
from aiodag_loadtest.plan import Load, Objectives, Plan
from aiodag_loadtest.targets import make_target

END, DONE = "event: end\ndata: null\n\n", "data: [DONE]\n\n"
ONE_REQUEST = Load(1, None, "constant", (1,), 0.001, 0, 30, 0, 0.1, 1, 0)


def data(**value):
    return f"data: {json.dumps(value)}\n\n"


def lines(*steps):
    return {"type": "application/jsonl", "steps": steps}


async def outcome(url, body, end_marker=None):
    """The number of items, or the kind of failure."""
    target = make_target(url, "POST", [], None, json.dumps(body), None, end_marker)
    generator = Generator(Plan(target, ONE_REQUEST, Objectives({}, None)), 0, time.monotonic())
    await generator.run()
    metrics = generator.take_metrics()
    return metrics.items if metrics.succeeded else next(iter(metrics.failures))


WORD, ERROR = data(choices=[{"delta": {"content": "a"}}]), data(error={"message": "no"})
BOOKKEEPING = [
    data(choices=[{"delta": {"role": "assistant"}}]),
    data(choices=[{"delta": {"content": None}, "finish_reason": "stop"}]),
    data(choices=[{"text": "", "finish_reason": "length"}]),
    data(choices=[], usage={"completion_tokens": 3}),
    ": keep-alive\n\n",
    "retry: 100\n\n",
]
CASES = {
    "an empty stream": ([END], 0),
    "events split anywhere": (["da", 0.01, "ta: 1\r\ndata: 2\r", 0.01, "\n\r\ndata: not json\n\n", END], 2),
    "bookkeeping": ([WORD, data(choices=[{"text": "a"}]), *BOOKKEEPING, DONE], 2),
    "a model's usage": ([data(prompt_tokens=3), 'data: "a"\n\n', data(text="b", finish_reason="stop"), END], 2),
    "a model's usage in lines": (lines('{"prompt_tokens": 3}\n"a"\n{}\n{"completion_tokens": 1}'), 2),
    "a tool call": ([data(choices=[{"delta": {"tool_calls": [{"index": 0}]}}]), DONE], 1),
    "lookalike items": ([data(error=0.5), data(choices=["a"]), data(choices=[]), data(choices=[{"a": 1}]), END], 4),
    "an error event": ([WORD, "event: error\ndata: {}\n\n"], "stream_error"),
    "an error chunk": ([WORD, ERROR], "stream_error"),
    "an error chunk, then done": ([WORD, ERROR, DONE], "stream_error"),
    "an error chunk, then a break": ([WORD, ERROR, None], "stream_error"),
    "a silent close": ([WORD], "cut_short"),
    "a broken connection": ([WORD, None], "cut_short"),
    "lines": (lines("1\n\n[2", 0.01, "]\r\n3"), 3),
    "half a line": (lines('1\n{"a":'), "cut_short"),
    "lines broken off": (lines("1\n", None), "cut_short"),
    "an error line": (lines('1\n{"error": {"status": 500}}\n', None), "stream_error"),
    "bytes broken off": ({"type": "application/octet-stream", "steps": ["abc", None]}, "cut_short"),
    "a redirect": ({"status": 307}, "http_307"),
}


@pytest.mark.parametrize("case", CASES)
async def test_outcome(server, case):
    body, expected = CASES[case]
    assert await outcome(server.url, {"steps": body} if isinstance(body, list) else body) == expected


async def test_streams_that_have_no_end_marker(server):
    assert await outcome(server.url, {"steps": [WORD]}, end_marker=False) == 1
    assert await outcome(f"{server.url}/generate_stream", {"steps": [WORD]}) == 1
    assert await outcome(f"{server.url}/generate_stream", {"steps": [WORD, ERROR]}) == "stream_error"


@pytest.mark.parametrize(("reply", "kind"), [(b"", "connection_lost"), (b"SSH-2.0\r\n\r\n", "bad_reply")])
async def test_servers_that_do_not_speak_http_and_then_are_gone(reply, kind):
    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/"
        assert await outcome(url, {}) == kind
    assert await outcome(url, {}) == "connect"
