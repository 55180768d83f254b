"""Actors of several processes, and deaths inside collectives."""

import asyncio
import os
import random
import signal

import pytest
import torch
import torch.distributed as dist

import aiodag
from tests.kit import Kit
from tests.runtime.versions import traffic
from tests.support import is_running, until


class Total:
    def __init__(self, journal):
        self.journal, self.value = journal, 0

    def close(self):
        self.journal.write(f"rank {dist.get_rank()} closed {self.value}")


@aiodag.actor(ranks=3)
class Ranked:
    def __init__(self):
        self.rank = dist.get_rank()
        self.seen = []

    def gathered(self, value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def step(self, number, raising=()):
        if self.rank in raising:
            raise ValueError(f"no {number}")
        self.seen.append(number)
        dist.all_reduce(total := torch.tensor(number + self.rank))
        return int(total)

    def alone(self, raising):
        if self.rank == raising:
            raise KeyError("alone")

    def apart(self):
        if self.rank:
            raise ValueError("before")
        dist.all_reduce(torch.ones(1), async_op=True)
        raise ValueError("after")

    def histories(self):
        return self.gathered(self.seen)

    def pids(self):
        return self.gathered(os.getpid())

    def add(self, tensor, totals):
        totals[0].value += int(tensor.sum()) * self.rank
        return self.gathered(totals[0].value)


@aiodag.actor(ranks=2, health_interval=0.05)
class CheckedRanks(Ranked):
    """Its second rank fails its health check once `folder` has a file that is named for the first one's process."""

    def __init__(self, version, folder):
        super().__init__()
        self.version, self.mark = version, folder / str(self.pids()[0])

    def check_health(self):
        if self.gathered(self.mark.exists())[0] and self.rank:
            raise OSError("the second rank is sick")

    def versions(self, seen):
        return [*seen, *self.gathered(self.version)]


@pytest.fixture
def processes(launcher):
    if launcher == "inline":
        pytest.skip("ranks are processes")


async def test_all_ranks_see_the_same_calls_whatever_is_cancelled(compiled, processes, journal):
    ranked, chance = Ranked.bind(), random.Random(0)
    with aiodag.InputNode() as inp:
        graph = ranked.step.bind(inp.number, inp.raising)
    with aiodag.InputNode() as inp:
        stateful = ranked.add.bind(inp, [aiodag.State(lambda: Total(journal))])
    async with compiled(graph) as dag, compiled(stateful) as adding:
        futures = [dag.execute(number=number) for number in range(300)]
        await futures[0]
        for future in chance.sample(futures, 150):
            future.cancel()
        await asyncio.wait(futures)
        assert all(each.cancelled() or each.result() == 3 * number + 3 for number, each in enumerate(futures))
        with pytest.raises(ValueError, match="no 5"):
            await dag.execute(number=5, raising=[0, 1, 2])
        (histories,) = await dag.call(ranked.histories)
        assert histories[0] == histories[1] == histories[2] == sorted(histories[0])
        assert 150 <= len(histories[0]) < 300

        async with adding.sequence() as sequence:
            assert await sequence.execute(torch.ones(100_000)) == [0, 100_000, 200_000]
            assert await sequence.execute(torch.ones(1)) == [0, 100_001, 200_002]
        await until(lambda: len(journal.entries) == 3)
        assert sorted(journal.entries) == ["rank 0 closed 0", "rank 1 closed 100001", "rank 2 closed 200002"]
        assert dag.stats().actors["Ranked"].restarts == 0


@pytest.mark.every_launcher
async def test_a_rank_that_raises_alone_or_dies_restarts_all(compiled, launcher, processes):
    ranked = Ranked.options(ranks=2).bind()
    with aiodag.InputNode() as inp:
        graph = ranked.step.bind(inp.number, inp.raising)
    async with compiled(graph) as dag:

        async def kill_rank_1():
            future = dag.execute(number=0, raising=[0])
            os.kill(pids[1], signal.SIGKILL)
            await future

        faults = [
            (lambda: dag.execute(number=7, raising=[1]), "rank 1 raised ValueError: no 7 in step, while other ranks"),
            (lambda: dag.call(ranked.alone, 0), "rank 0 raised KeyError"),
            (lambda: dag.call(ranked.apart), "rank 0 raised ValueError: after"),
            (kill_rank_1, "Ranked rank 1 died"),
        ]
        # The ranks find an error among themselves, and each restart loads torch anew. Only a death is the launcher's.
        faults = faults if launcher == "local" else faults[-1:]
        for fault, message in faults:
            (pids,) = await dag.call(ranked.pids)
            with pytest.raises(aiodag.ActorDiedError, match=message):
                await fault()
            assert await dag.execute(number=1) == 3
            await until(lambda: not any(map(is_running, pids)))  # noqa: B023
        assert dag.stats().actors["Ranked"].restarts == len(faults)


async def test_a_constructor_that_fails_on_one_rank_fails_compile():
    @aiodag.actor(ranks=2)
    class Uneven:
        def __init__(self):
            if dist.get_rank():
                raise OSError("no weights")
            dist.barrier()

        def run(self):
            pass

    with aiodag.InputNode():
        graph = Uneven.bind().run.bind()
    with pytest.raises(OSError, match="no weights"):
        await aiodag.compile(graph, launcher="local")
    with pytest.raises(aiodag.GraphError, match='use launcher="local"'):
        await aiodag.compile(graph, launcher="inline")


async def test_no_survivor_hangs_when_one_of_four_dies_inside_a_collective(compiled, processes):
    actors = [Kit.options(name=f"w{rank}").bind() for rank in range(4)]
    with aiodag.InputNode():
        sums = aiodag.collective.allreduce.bind([each.apply.bind(torch.ones, 2 << 20) for each in actors])
        graph = actors[0].apply.bind(torch.mean, sums[0])
    async with compiled(graph) as dag:
        futures = [dag.execute() for _ in range(12)]
        await futures[0]
        os.kill(dag.stats().actors["w2"].pid, signal.SIGKILL)
        # Those that still wait in the client run after the restart, so the last need not be one that fails.
        results = await asyncio.gather(*futures, *(dag.execute() for _ in range(4)), return_exceptions=True)
        assert all(isinstance(each, aiodag.ActorDiedError) or each == 4 for each in results)
        assert any("w2 died" in str(each) for each in results)
        assert await dag.execute() == 4


async def test_ranks_are_scaled_checked_and_updated_under_load(compiled, processes, tmp_path):
    def build(version):
        with aiodag.InputNode() as inp:
            return CheckedRanks.bind(version, tmp_path).versions.bind(inp)

    async with compiled(build("v1"), retries=1) as dag, traffic(dag, callers=2) as answered:
        await dag.scale("CheckedRanks", 2)
        sick, sound = dag.stats().actors["CheckedRanks"].pids
        (tmp_path / str(sick)).touch()
        await until(lambda: dag.stats().actors["CheckedRanks"].restarts)
        await dag.scale("CheckedRanks", 1)
        assert dag.stats().actors["CheckedRanks"].pids == [sound]
        await dag.update(build("v2"))
        await until(lambda: "v2" in answered)
