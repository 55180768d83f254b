"""`check_health`, and replicas that fail more often than their peers."""

import asyncio
import os
import threading
from collections import Counter

import pytest

import aiodag
from aiodag.worker.host import health
from tests.runtime.versions import Model, flag, one_stage
from tests.support import until


@aiodag.actor(health_interval=0.02)
class Checked(Model):
    def check_health(self):
        if self.has("all sick") or self.has(f"sick {os.getpid()}"):
            raise OSError("the disk is gone")

    def answer(self, is_bad):
        if is_bad or self.has(f"broken {os.getpid()}"):
            raise ValueError(os.getpid())
        return os.getpid()


@aiodag.actor(health_interval=0.02)
class CheckedAsync(Checked):
    async def check_health(self):
        await asyncio.sleep(0)
        super().check_health()


@pytest.mark.parametrize("kind", [Checked, CheckedAsync])
async def test_an_unhealthy_replica_finishes_its_requests_gets_no_more_and_is_restarted(compiled, tmp_path, kind):
    async with compiled(one_stage(kind.options(name="m", replicas=2).bind("v1", tmp_path), "wait")) as dag:
        sick, sound = dag.stats().actors["m"].pids
        with flag(tmp_path / "gate"), flag(tmp_path / f"sick {sick}"):
            running = [dag.execute(0), dag.execute(1)]
            await until(lambda: dag.stats().actors["m"].ready_replicas == 1)
            later = [dag.execute(0) for _ in range(4)]
        assert {who[0] for _, _, who in await asyncio.gather(*running)} == {sick, sound}
        assert {who[0] for _, _, who in await asyncio.gather(*later)} == {sound}
        await until(lambda: dag.stats().actors["m"].ready_replicas == 2)
        assert sick not in dag.stats().actors["m"].pids and dag.stats().actors["m"].restarts == 1


@pytest.mark.every_launcher
async def test_a_replica_must_pass_before_it_takes_requests(compiled, tmp_path):
    graph = one_stage(Checked.bind("v2", tmp_path))
    async with compiled(one_stage(Model.bind("v1"))) as dag:
        with flag(tmp_path / "all sick"):
            for start in (compiled(graph), dag.update(graph)):
                with pytest.raises(OSError, match="the disk is gone"):
                    await start
        assert (await dag.execute(0))[1] == "v1"


async def test_a_first_check_that_hangs_fails_the_start():
    @aiodag.actor
    class Hanging(Model):
        def __init__(self):
            super().__init__()
            health.LONGEST_SECONDS = 0.1

        def check_health(self):
            threading.Event().wait()

    with pytest.raises(aiodag.ActorDiedError, match=r"check_health did not end within 0\.1 s"):
        await aiodag.compile(one_stage(Hanging.bind()), launcher="local")


async def test_an_unhealthy_actor_with_no_restarts_left_is_lost(compiled, tmp_path):
    async with compiled(one_stage(Checked.options(max_restarts=0).bind("v1", tmp_path))) as dag:
        (tmp_path / "all sick").touch()
        await until(lambda: dag.stats().lost)
        with pytest.raises(aiodag.ActorDiedError, match="failed its health check with OSError: the disk is gone"):
            await dag.execute(0)


async def test_a_replica_that_fails_at_once_gets_little_traffic_until_it_works_again(compiled, tmp_path):
    async def outcomes(count, is_bad=False):
        async def one():
            try:
                return await dag.execute(is_bad)
            except ValueError:
                return "failed"

        return Counter([each for _ in range(count // 8) for each in await asyncio.gather(*(one() for _ in range(8)))])

    async with compiled(one_stage(Checked.options(replicas=2).bind("v1", tmp_path), "answer")) as dag:
        broken, sound = dag.stats().actors["Checked"].pids
        assert await outcomes(200, is_bad=True) == {"failed": 200}
        assert min((after := await outcomes(200))[broken], after[sound]) > 60
        with flag(tmp_path / f"broken {broken}"):
            await outcomes(104)
            assert (await outcomes(1000))["failed"] < 30
        assert (await outcomes(400))[broken] > 100


def test_bad_options_are_refused():
    with pytest.raises(aiodag.GraphError, match="health_interval must be"):
        Checked.options(health_interval=0)
    with pytest.raises(aiodag.GraphError, match="check_health must be a plain `def`"):
        CheckedAsync.options(ranks=2).bind()
