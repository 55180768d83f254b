"""A Ray cluster of two nodes. They share this machine, and are linked as two hosts would be.

Each actor imports this file, so torch is imported only where it is used.
"""

import asyncio
import ctypes
import importlib
import os
import signal
import sys
import threading

import numpy
import psutil
import pytest

import aiodag
from aiodag.launchers.ray import launcher as ray_launcher
from benchmarks.private_ray import second_node
from tests.kit import Kit
from tests.runtime.versions import Holder, Model, one_stage
from tests.support import idle, until

FAR = {"resources": {"far": 1}}
NEAR = {"resources": {"node:__internal_head__": 0.01}}
RARE = {"resources": {"rare": 1}}


@pytest.fixture(scope="module")
def far(ray_cluster):
    with second_node(ray_cluster) as node:
        yield node


@aiodag.actor
class Placed(Kit):
    def __init__(self, *_):
        pass

    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()

    def total(self, value):
        import torch

        torch.distributed.all_reduce(value)
        return value


def chain(*actors):
    with aiodag.InputNode() as inp:
        node = inp
        for actor in actors:
            node = actor.echo.bind(node)
    return node


@pytest.fixture(scope="module")
async def spread(far):
    """One actor on the caller's node, and two on the other."""
    actors = [Kit.options(name=name, ray_options=NEAR if name == "a" else FAR).bind() for name in "abc"]
    with aiodag.InputNode() as inp:  # So that their couriers' links are not taken for a test's leak.
        summed = aiodag.collective.allreduce.bind([each.echo.bind(inp) for each in actors])[0]
    async with aiodag.compile(chain(*actors, actors[0], actors[2])) as dag, aiodag.compile(summed):
        yield actors, dag


def connections(one, other):
    ends = {each.laddr for each in psutil.Process(other).net_connections("tcp")}
    return sum(each.raddr in ends for each in psutil.Process(one).net_connections("tcp"))


async def test_each_edge_picks_its_way(spread):
    _, dag = spread
    values = [numpy.arange(size) for size in (0, 5, 9000, 5_000_000, 3)] + [[numpy.full(8193, n) for n in range(600)]]
    for value, result in zip(values, await asyncio.gather(*map(dag.execute, values)), strict=True):
        assert numpy.array_equal(value, result)
    a, b = (dag.stats().actors[name].pid for name in "ab")
    assert connections(os.getpid(), a) <= 1 < connections(os.getpid(), b)  # One may be Ray's own.
    assert [edge.transport for edge in dag.stats().edges] == ["shm", "tcp", "shm", "tcp", "tcp", "tcp"]


async def test_a_large_value_keeps_moving_and_stays_captured_while_its_sender_computes(spread, journal):
    (a, b, _), _ = spread

    def spoil(array):
        array += 1
        journal.block_until("0")

    with aiodag.InputNode():
        array = a.apply.bind(numpy.zeros, 10_000_000, "i4")
        graph = b.note.bind(journal, b.apply.bind(numpy.max, array))
        a.apply.bind(spoil, array)
    async with aiodag.compile(graph) as dag:
        assert await dag.execute() == 0


async def test_streams_and_cancellation_cross_hosts(spread, journal):
    (a, b, _), _ = spread
    with aiodag.InputNode():
        graph = a.add.bind(b.endless.bind(journal))
    async with aiodag.compile(graph) as dag:
        stream = dag.stream()
        assert [await anext(stream) for _ in range(100)] == list(range(1, 101))
        await stream.aclose()
        await journal.sees("closed")
        await idle(dag)


async def test_collectives_transfers_and_barriers_cross_hosts(spread):
    import torch

    actors, _ = spread
    with aiodag.InputNode() as inp:
        sums = aiodag.collective.allreduce.bind([each.add.bind(inp, rank) for rank, each in enumerate(actors)])
        met = [each.apply_async.bind(aiodag.barrier, ["a", "b", "c"]) for each in actors]
        moved = actors[1].echo.bind(sums[0].with_type_hint(aiodag.TorchTensorType(transport="gloo")))
        graph = aiodag.MultiOutputNode([moved, *sums, *met])
    async with aiodag.compile(graph) as dag:
        results = await dag.execute(torch.ones(100_000))
    assert [set(each.tolist()) for each in results[:4]] + results[4:] == [{6}] * 4 + [None] * 3


async def test_a_reader_too_busy_to_read_is_not_taken_for_dead(spread):
    (a, b, _), dag = spread
    before = dag.stats().actors["b"].restarts
    with aiodag.InputNode():
        graph = b.apply.bind(lambda _: ctypes.PyDLL(None).sleep(7), a.echo.bind(1))
    async with aiodag.compile(graph) as blocking:
        blocked = blocking.execute()
        await until(lambda: blocking.stats().waiting)
        assert len(await dag.execute(bytes(64 << 20))) == 64 << 20
        await blocked
    assert dag.stats().actors["b"].restarts == before


async def test_neighbours_are_packed_replicas_spread_and_ranks_may_span_hosts(far):
    import torch

    stages = [Placed.options(num_cpus=cpus).bind() for cpus in (0, 1, 1, 1)]
    pair = Placed.options(replicas=2).bind()
    async with aiodag.compile(chain(*stages, pair)) as dag:
        assert [await dag.call(each.node) == [far] for each in stages] == [False, False, False, True]
        assert len(set(await dag.call(pair.node))) == 2
        with pytest.raises(aiodag.GraphError, match=r"Placed asks for 2 CPU, but 1 Ray node has [01] CPU and 1"):
            await aiodag.compile(chain(Placed.options(num_cpus=2).bind()))
    with aiodag.InputNode() as inp:
        graph = Placed.options(ranks=2, num_cpus=2).bind().total.bind(inp)
    async with aiodag.compile(graph) as dag:
        assert (await dag.execute(torch.ones(50_000))).eq(2).all()


async def test_a_placement_group_is_honoured_and_a_wait_is_not_silent(far, monkeypatch, caplog):
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group = ray.util.placement_group([{"rare": 1}])
    try:
        options = RARE | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
        async with aiodag.compile(chain(actor := Placed.options(ray_options=options).bind())) as dag:
            assert await dag.call(actor.node) == [far]
        monkeypatch.setattr(ray_launcher, "_PLACEMENT_SECONDS", 1)
        monkeypatch.setattr(ray_launcher, "_PLACEMENT_NOTICE_SECONDS", 0.2)
        with pytest.raises(aiodag.GraphError, match="Kit asks for 1 rare, but 2 Ray nodes have 0 rare free"):
            await aiodag.compile(chain(Kit.options(ray_options=RARE).bind()))
        assert "Kit waits for Ray: Kit asks for 1 rare" in caplog.text
    finally:
        ray.util.remove_placement_group(group)


async def test_a_runtime_environment_and_an_attached_actor_on_another_host(far):
    import ray

    class Doubler:
        def double(self, value):
            return 2 * value

    handle = ray.remote(num_cpus=0, **FAR)(Doubler).remote()
    options = FAR | {"runtime_env": {"env_vars": {"WORD": "ho"}}}
    with aiodag.InputNode():
        graph = aiodag.attach(handle).double.bind(Kit.options(ray_options=options).bind().apply.bind(os.getenv, "WORD"))
    async with aiodag.compile(graph) as dag:
        assert await dag.execute() == "hoho"
    ray.kill(handle)


async def test_a_compile_that_fails_gives_its_room_back(spread):
    greedy = Placed.options(ray_options=RARE)
    with pytest.raises(aiodag.GraphError, match="cannot be pickled") as kept:
        await aiodag.compile(chain(greedy.bind(threading.Lock())))
    async with aiodag.compile(chain(greedy.bind())) as dag:
        assert await dag.execute(str(kept.value)) == str(kept.value)


async def test_the_users_modules_reach_a_host_that_lacks_them(far, tmp_path, monkeypatch):
    files = {
        "shipped/stages.py": "import aiodag\n@aiodag.actor\nclass Stage:\n"
        "    def echo(self, value):\n        from .late import TWO\n        return TWO / value\n",
        "shipped/__init__.py": "",
        "shipped/late.py": "TWO = 2\n",
    }
    (tmp_path / "shipped").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    stage = importlib.import_module("shipped.stages").Stage.options(ray_options=FAR).bind()
    async with aiodag.compile(chain(stage)) as dag:
        (tmp_path / "shipped").rename(tmp_path / "gone")
        os.kill(dag.stats().actors["Stage"].pid, signal.SIGKILL)
        await until(lambda: not dag.stats().ready)
        assert await dag.execute(1) == 2
        with pytest.raises(ZeroDivisionError) as caught:
            await dag.execute(0)
    assert "return TWO / value" in str(caught.value.__cause__)
    del sys.modules["shipped"], sys.modules["shipped.stages"]


async def test_a_holder_on_another_host_follows_the_scaling_of_what_it_holds(far):
    model = Model.options(ray_options=NEAR).bind("v1")
    holder = Holder.options(ray_options=FAR).bind(one_stage(model, "wait"))
    async with aiodag.compile(one_stage(holder, "once")) as dag:
        await dag.scale(model, 2)
        answers = await asyncio.gather(*(dag.execute(numpy.full(100_000, number)) for number in range(8)))
        assert [value[-1] for value, _, _ in answers] == list(range(8))
        assert len({who for _, _, who in answers}) == 2
        await dag.scale(model, 1)
        assert (await dag.execute(0))[1] == "v1"


async def test_a_replica_that_does_not_fit_is_a_demand_that_rays_autoscaler_sees(spread):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.runtime_context import get_runtime_context

    def is_demanded():
        requests = get_cluster_resource_state(GcsClient(get_runtime_context().gcs_address)).pending_resource_requests
        return any("rare" in each.request.resources_bundle for each in requests)

    half = Kit.options(ray_options={"resources": {"rare": 0.5}})
    async with aiodag.compile(chain(actor := half.bind())) as dag, aiodag.compile(chain(half.bind())) as other:
        scaling = asyncio.create_task(dag.scale(actor, 2))
        await until(is_demanded)
        assert (await dag.execute(1), scaling.done()) == (1, False)
        await other.close()
        await scaling
        assert len(set(await dag.call(actor.pid))) == 2
