"""Priorities over HTTP. The runtime's tests cover the order inside a graph."""

import asyncio

import pytest

from aiodag_server.http.limiting import RequestGate
from aiodag_server.settings import Settings
from tests.service.media_graphs import all_graphs
from tests.service.serving import app_of, serve_command, serving, session_with, stats, status
from tests.support import ROOT, until


@pytest.fixture(scope="module")
async def server():
    async with serving(app_of("create_app", {"urgency": all_graphs()["urgency"]})) as served:
        yield served


def routes(priority):
    tensor = {"name": "prompt", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    return {
        "/v1/completions": {"model": "urgency", "prompt": "a", "priority": priority},
        "/v2/models/urgency/infer": {"inputs": [tensor], "parameters": {"priority": priority}},
        "/v2/models/urgency/generate": {"text_input": "a", "parameters": {"priority": priority}},
    }


async def test_each_protocol_has_its_field_and_the_header_comes_first(http):
    for path, body in routes(-7).items():
        for headers, expected in [({}, '"-7"'), ({"request-priority": "+5"}, '"5"')]:
            async with http.post(path, json=body, headers=headers) as response:
                assert expected in await response.text(), path
    for headers, expected in [({"request-priority": "-1"}, "-1"), ({}, "0")]:
        async with http.post("/graphs/urgency", headers=headers) as response:
            assert await response.json() == expected


@pytest.mark.parametrize("wrong", ["high", 1.5, 2**63, True])
async def test_a_wrong_header_is_refused_and_a_field_of_another_kind_still_passes(http, wrong):
    async with http.post("/graphs/urgency", headers={"request-priority": str(wrong)}) as response:
        assert (response.status, "Request-Priority" in await response.text()) == (400, True)
    for path, body in routes(wrong).items():
        async with http.post(path, json=body) as response:
            assert f'"{2**63 - 1 if wrong == 2**63 else 0}"' in await response.text()


async def test_the_queue_before_an_app_of_the_users_own_does_the_same():
    gate, entered = RequestGate(Settings(max_inflight=1, max_queued=2), None), []

    async def request(priority):
        await gate.enter(priority)
        entered.append(priority)
        gate.leave()

    await gate.enter(0)
    tasks = [asyncio.create_task(request(priority)) for priority in (5, 3, 7, -1)]
    await until(lambda: tasks[0].done() and tasks[2].done())
    gate.leave()
    await asyncio.wait(tasks)
    assert entered == [-1, 3]
    assert [tasks[0].exception().status, tasks[2].exception().status] == [429, 429]


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_full_queue_refuses_the_least_urgent_and_the_others_go_in_order(tmp_path, journal, workers):
    flags = ["--max-inflight=1", "--max-queued=3", f"--workers={workers}", "--launcher=local"]
    with serve_command("tests.service.media_graphs:served", *flags, log=tmp_path / "log", cwd=ROOT) as (_, url):
        async with session_with(url) as http:
            sent = {}

            def send(priority):
                body = {"model": "note", "prompt": str(priority), "journal": str(journal.path)}
                if priority % 2:
                    request = http.post(
                        "/graphs/note",
                        json={"prompt": str(priority), "journal": str(journal.path)},
                        headers={"request-priority": str(priority)},
                    )
                else:
                    request = http.post(
                        "/v2/models/note/generate",
                        json={
                            "text_input": str(priority),
                            "journal": body["journal"],
                            "parameters": {"priority": priority},
                        },
                    )
                sent[priority] = asyncio.create_task(status(request))

            async def holds(count):
                now = await stats(http, "note")
                return now["inflight"] + now["queued"] == count

            for count, priority in enumerate([9, 5, 7, 6], 1):
                send(priority)
                await until(lambda count=count: holds(count))
            for priority, refused in [(8, 8), (2, 7), (-1, 6), (0, 5)]:
                send(priority)
                assert await sent[refused] == 429
                await until(lambda: holds(4))
            journal.write("go")
            assert [await sent[each] for each in (9, -1, 0, 2)] == [200] * 4
            assert journal.entries == ["9", "go", "-1", "0", "2"]
