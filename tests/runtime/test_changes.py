"""Scaling, updates, kills, cancellations and a close, in random orders and under load."""

import asyncio
import contextlib
import itertools
import os
import random
import signal

import psutil
import pytest

import aiodag
from tests.runtime.versions import flag, pipeline, traffic
from tests.support import until

SEEDS = int(os.environ.get("AIODAG_TEST_CHANGES", 4))


def actor_processes():
    """Those of the session's lasting actors are among them."""
    found = set()
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found |= {each.pid} if each.name().startswith(("first", "last")) and each.status() != "zombie" else set()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_any_overlap_of_changes_leaves_one_version_and_no_stray_process(seed, tmp_path):
    rng, names = random.Random(seed), (f"v{number}" for number in itertools.count(2))
    kills = seed % 2

    async def kill():
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(rng.choice(sorted(actor_processes())), signal.SIGKILL)

    async def one_change():
        change = rng.choice(
            [lambda: dag.scale(rng.choice(["first", "last"]), rng.randint(0, 3))] * 3
            + [lambda: dag.update(pipeline(next(names)), overlap=rng.random() < 0.6)] * 2
            + [lambda: dag.update(pipeline("bad", tmp_path), overlap=rng.random() < 0.5)]
            + [kill] * kills
        )
        patience = rng.choice([None, None, rng.uniform(0, 0.2)])
        await asyncio.sleep(rng.uniform(0, 0.3))
        try:
            with contextlib.suppress(TimeoutError, ValueError, aiodag.ClosedError, *[aiodag.ActorDiedError] * kills):
                async with asyncio.timeout(patience):
                    await change()
        except aiodag.GraphError as error:
            if "was not scaled, because an update stopped it" not in str(error):
                raise

    def is_settled():
        actors = dag.stats().actors.values()
        return all(each.ready_replicas == each.wanted_replicas for each in actors) and actor_processes() == {
            pid for each in actors for pid in each.pids
        }

    with flag(tmp_path / "no start bad"):
        async with aiodag.compile(pipeline("v1"), launcher="local", max_inflight=4) as dag:
            async with traffic(dag, tolerated=(aiodag.ActorDiedError,) * kills):
                await asyncio.gather(*(one_change() for _ in range(10)))
                await until(is_settled)
            assert len({tuple(each) for each in await asyncio.gather(*(dag.execute([]) for _ in range(20)))}) == 1
            changes = asyncio.gather(*(one_change() for _ in range(5)))
            await asyncio.sleep(rng.uniform(0, 0.3))
            await dag.close(rng.choice([None, 0]))
            assert not actor_processes()
            await changes
