"""`aiodag serve --workers`: several front ends, one set of actors."""

import asyncio
import contextlib
import os
import signal

import aiohttp
import psutil
import pytest

from tests.runtime.versions import flag
from tests.service.operated import APP, operated
from tests.service.serving import stats
from tests.support import is_running, until

pytestmark = pytest.mark.slow


async def one_connection_to_each(service, stack):
    """Gives a session for each front end, by its process id."""
    sessions = {}

    async def connect():
        session = await stack.enter_async_context(aiohttp.ClientSession(service.url))
        sessions.setdefault((await service.ask(http=session))["front_end"], session)
        return len(sessions) == 2

    await until(connect)
    return sessions


async def test_front_ends_share_actors_limits_and_metrics_and_die_alone(tmp_path):
    flags = ["--workers=2", "--max-inflight=2", "--max-queued=0", "--admin-key=k"]
    async with operated(tmp_path, *flags) as service, contextlib.AsyncExitStack() as stack:
        (doomed, one), (lucky, other) = (await one_connection_to_each(service, stack)).items()
        first = await service.ask(http=one)
        assert (await service.ask(http=other))["pid"] == first["pid"]
        served = await service.metric('aiodag_requests_total{graph="ask",outcome="ok"')
        assert served >= 4 and served == await service.metric("flow_calls_total")

        with flag(gates := tmp_path / "one"), flag(gate := tmp_path / "other"):
            lost = asyncio.create_task(service.ask(http=one, gate=str(gates)))
            kept = asyncio.create_task(service.ask(http=other, gate=str(gate)))

            async def both_run():
                return await service.metric('aiodag_node_calls_total{graph="ask"') == served + 2

            await until(both_run)
            assert (await service.ask(), (await stats(service.http, "ask"))["inflight"]) == (429, 2)
            service.edit('"f1"', '"not reloaded yet"')
            os.kill(doomed, signal.SIGKILL)
            with pytest.raises(aiohttp.ClientError):
                await lost
            await until((tmp_path / "one.cancelled").exists)
        assert await kept == first | {"front_end": lucky}
        sessions = await one_connection_to_each(service, stack)
        assert [await service.ask(http=each) for each in sessions.values()] == [
            first | {"front_end": pid} for pid in sessions
        ]
        assert await service.metric('aiodag_requests_total{graph="ask",outcome="ok"') > served

        async with service.http.put(
            "/graphs/ask/actors/model", json={"replicas": 2}, headers={"x-api-key": "k"}
        ) as reply:
            assert (await reply.json())["ready"] == 2
        service.edit('"w1"', '"w2"')
        await service.reloaded(lambda: service.process.send_signal(signal.SIGHUP))
        assert [(await service.ask(http=each))["weights"] for each in sessions.values()] == ["w2", "w2"]
        assert await service.metric('aiodag_actor_replicas_wanted{actor="model",graph="ask"') == 2
        await until(lambda: not is_running(first["pid"]))

        family = psutil.Process(service.process.pid).children(recursive=True)
        service.process.kill()
        await until(lambda: not any(is_running(each.pid) for each in family))


async def test_the_graphs_of_an_app_are_shared_too_and_all_front_ends_drain(tmp_path):
    flags = ["--workers=2", "--max-inflight=1", "--max-queued=1"]
    async with operated(tmp_path, *flags, source=APP, name="app") as service, contextlib.AsyncExitStack() as stack:
        sessions = list((await one_connection_to_each(service, stack)).values())
        (model,) = {(await service.ask(http=each))["pid"] for each in sessions}
        service.edit('"f1"', '"f2"')
        await service.reloaded(lambda: service.process.send_signal(signal.SIGHUP))
        with flag(gate := tmp_path / "gate"):
            asking = [asyncio.create_task(service.ask(http=each, gate=str(gate))) for each in (*sessions, None)]
            (refused,), admitted = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            service.process.terminate()
            await until(lambda: "Finishing" in service.log)
        assert refused.result() == 429
        assert [(each["flow"], each["pid"]) for each in await asyncio.gather(*admitted)] == [("f2", model)] * 2
        await until(lambda: service.process.poll() is not None)
        assert (service.process.returncode, "Traceback" in service.log) == (0, False)


async def test_a_scrape_has_the_metrics_of_every_front_end_while_the_console_polls(tmp_path):
    async with operated(tmp_path, "--workers=2") as service:

        async def get(path):
            async with service.http.get(path) as reply:
                return await reply.text()

        for _ in range(10):
            scrape, *_ = await asyncio.gather(get("/metrics"), get("/graphs"), get("/graphs"))
            assert all(f'flow_calls_total{{front_end="{index}"}}' in scrape for index in range(2))


async def test_a_model_is_ready_at_the_first_probe_after_its_actor_is_back(tmp_path):
    async with operated(tmp_path, "--workers=2") as service:  # The session keeps one connection, to one front end.

        async def is_down(path="/readyz"):
            async with service.http.get(path) as reply:
                await reply.read()
                return reply.status == 503

        with flag(tmp_path / "held"):
            os.kill((await service.ask())["pid"], signal.SIGKILL)
            await until((tmp_path / "starting").exists)
            assert await is_down()
        assert (await service.ask())["weights"] == "w1"
        assert not await is_down("/v2/models/ask/ready")
