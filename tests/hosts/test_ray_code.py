"""Actors and graphs that were written for Ray."""

import asyncio
import os
import signal
import threading
from types import SimpleNamespace

import pytest

import aiodag
from aiodag.ray_interop import actors as attached
from tests.kit import Kit
from tests.support import idle, until

ray = pytest.importorskip("ray")
from ray.dag import InputNode, MultiOutputNode  # noqa: E402
from ray.experimental import collective  # noqa: E402


class Plain:
    def __init__(self):
        self.notes = []

    def add(self, value: int, amount: int = 1) -> int:
        return asyncio.run(asyncio.sleep(0, value + amount))  # A plain thread may do that.

    @ray.method(num_returns=2)
    def divide(self, value):
        return divmod(value, 3)

    def note(self, value):
        self.notes.append(value)
        return value

    def read(self):
        return self.notes

    def fill(self, value):
        import torch  # Here, because every actor of this class imports this file.

        return torch.full((4,), float(value))

    def listed(self, tensor):
        return tensor.tolist()

    def count(self, stop):
        yield from range(stop)


class Async:
    def __init__(self):
        self.gate = asyncio.Event()
        self.cleaned = 0

    async def open(self):
        self.gate.set()
        return threading.get_ident()

    async def wait(self):
        try:
            await self.gate.wait()
            return threading.get_ident()
        finally:
            await asyncio.sleep(0.05)
            self.cleaned += 1

    def add(self, value, amount=1):
        return value + amount

    async def doubled(self, items):
        await aiodag.barrier(["Async"])
        task = asyncio.current_task()
        async for item in items:
            assert asyncio.current_task() is task
            yield 2 * item

    async def cleanings(self):
        return self.cleaned


@pytest.fixture(scope="module")
def handles(ray_cluster):
    actors = [ray.remote(num_cpus=0)(Plain).remote() for _ in range(3)]
    yield actors
    for actor in actors:
        ray.kill(actor)


def chain(inp, a, b, c):
    return c.add.bind(b.add.bind(a.add.bind(inp), 10))


def diamond(inp, a, b, c):
    top = a.add.bind(inp)
    return a.add.bind(b.add.bind(top), c.add.bind(top, amount=5))


def by_index_and_name(inp, a, b, c):
    return MultiOutputNode([a.add.bind(inp[0], inp.x), b.add.bind(inp[1], inp["y"])])


def several_returns(inp, a, b, c):
    quotient, rest = a.divide.bind(inp)
    return MultiOutputNode([b.add.bind(quotient), c.add.bind(rest)])


def hinted(inp, a, b, c):
    return b.listed.bind(a.fill.bind(inp).with_tensor_transport("shm"))


@pytest.mark.parametrize("shape", [chain, diamond, by_index_and_name, several_returns, hinted])
async def test_results_equal_those_of_rays_own_compiled_graphs(handles, shape):
    args, kwargs = ((7, 8), {"x": 20, "y": 30}) if shape is by_index_and_name else ((7,), {})
    with InputNode() as inp:
        graph = shape(inp, *handles)
    async with aiodag.compile(graph) as dag:
        ours = await dag.execute(*args, **kwargs)
        assert dag.options.ordered

    def theirs():
        compiled = graph.experimental_compile()
        try:
            return ray.get(compiled.execute(*args, **kwargs))
        finally:
            compiled.teardown()

    assert ours == await asyncio.to_thread(theirs)


async def test_a_method_must_return_as_many_values_as_it_declares(handles):
    with InputNode() as inp:
        graph = MultiOutputNode(list(handles[2].note.options(num_returns=2).bind(inp)))
    async with aiodag.compile(graph) as dag:
        assert await dag.execute((1, 2)) == [1, 2]
        for value, found in (((1, 2, 3), "3 values"), ((1,), "1 values"), ("ab", "str"), ({0: 1, 1: 2}, "dict")):
            with pytest.raises(aiodag.NodeError, match=f"num_returns=2, but returned {found}"):
                await dag.execute(value)


async def test_unread_calls_run_in_order_and_the_actor_answers_throughout(handles):
    a, b, _ = handles
    with InputNode() as inp:
        late = b.add.bind(inp)
        a.note.bind(late)
        graph = a.note.bind(inp)
    assert ".note#2" in str(aiodag.plan(graph))
    async with aiodag.compile(graph) as dag:
        assert await asyncio.gather(dag.execute(10), dag.execute(20)) == [10, 20]
        assert [await a.read.remote()] == await dag.call(aiodag.attach(a).read) == [[11, 10, 21, 20]]
    assert await a.add.remote(1) == 2
    await until(lambda: not ray.get(a.__ray_call__.remote(aiodag_threads)))


def aiodag_threads(_):
    return [each.name for each in threading.enumerate() if each.name.startswith("aiodag")]


async def test_rays_collective_nodes(handles):
    from ray.experimental.util.types import ReduceOp

    pair = handles[:2]
    with InputNode() as inp:
        tensors, others = ([each.fill.bind(inp[rank + start]) for rank, each in enumerate(pair)] for start in (0, 1))
        rounds = [
            collective.allreduce.bind(tensors, ReduceOp.MAX),
            collective.allgather.bind(tensors),
            collective.reducescatter.bind(tensors),
            collective.allreduce.bind([tensors, others])[1],
        ]
        graph = MultiOutputNode([node for each in rounds for node in each])
    async with aiodag.compile(graph) as dag:
        results = [each.tolist() for each in await dag.execute(1, 2, 5)]
    assert results == [[2] * 4] * 2 + [[1] * 4 + [2] * 4] * 2 + [[3] * 2] * 2 + [[3] * 4, [7] * 4]


async def test_coroutines_run_on_the_actors_own_loop_and_are_cancelled_there(handles):
    handle = ray.remote(num_cpus=0)(Async).remote()
    actor = aiodag.attach(handle)
    with aiodag.InputNode():
        waiting = actor.wait.bind()
    with aiodag.InputNode() as inp:
        numbers = actor.doubled.bind(aiodag.whole(aiodag.attach(handles[0]).count.bind(inp)))
        mixed = Kit.bind().add.bind(actor.add.bind(numbers))
    async with aiodag.compile(waiting) as dag, aiodag.compile(mixed) as streaming:
        cancelled, kept = dag.execute(), dag.execute()
        assert await streaming.execute(50) == list(range(2, 102, 2))
        left_early = streaming.stream(10**9)
        assert await anext(left_early) == 2
        await left_early.aclose()
        await idle(streaming)
        cancelled.cancel()
        await until(lambda: dag.stats().inflight == 1)
        assert await handle.cleanings.remote() == 1
        assert await handle.open.remote() == await kept
        await idle(dag)
    ray.kill(handle)


async def test_an_attached_actor_returns_only_if_ray_restarts_it_however_slowly(
    ray_cluster, journal, caplog, monkeypatch
):
    monkeypatch.setattr(attached, "_NOTICE_SECONDS", 0.5)

    class Slow(Plain):
        def __init__(self):
            if ray.get_runtime_context().was_current_actor_reconstructed:
                journal.block_until("go")

    handle = ray.remote(num_cpus=0, max_restarts=1)(Slow).remote()
    with aiodag.InputNode() as inp:
        graph = aiodag.attach(handle).add.bind(inp.value)
    assert [each.annotation for each in aiodag.plan(graph).inputs] == [int]
    async with aiodag.compile(graph) as dag:
        os.kill(dag.stats().actors["Slow"].pid, signal.SIGKILL)
        await until(lambda: "Slow waits for Ray" in caplog.text)
        journal.write("go")
        assert await dag.execute(value=1) == 2
        assert "failed to restart" not in caplog.text
        ray.kill(handle)
        await until(lambda: not dag.stats().ready)
        with pytest.raises(aiodag.ActorDiedError):
            await dag.execute(value=1)
        assert "Ray could not start" in dag.stats().lost


def test_an_actor_that_never_starts_is_not_waited_for(ray_cluster, monkeypatch, caplog):
    monkeypatch.setattr(attached, "_NOTICE_SECONDS", 0.05)
    monkeypatch.setattr(attached, "_ANSWER_SECONDS", 0.05)
    handle = ray.remote(resources={"absent": 1})(Plain).remote()
    with pytest.raises(aiodag.GraphError, match="did not answer in time: it waits for resources"):
        aiodag.attach(handle)
    assert "has not answered yet" in caplog.text
    ray.kill(handle)


def test_what_has_no_equivalent_is_named(handles):
    from ray.experimental.channel.cpu_communicator import CPUCommunicator

    a, b, _ = handles
    shapes = {
        "FunctionNode": lambda inp: ray.remote(lambda value: value).bind(inp),
        "ClassNode": lambda inp: ray.remote(Plain).bind().add.bind(inp),
        "ObjectRef": lambda inp: a.add.bind(inp, ray.put(1)),
        "device=": lambda inp: b.listed.bind(a.fill.bind(inp).with_tensor_transport(device="cpu")),
        "CPUCommunicator": lambda inp: a.fill.bind(inp).with_tensor_transport(CPUCommunicator(2, [a, b])),
        "needs a GPU": lambda inp: b.listed.bind(a.fill.bind(inp).with_tensor_transport("nccl")),
        "inside a SimpleNamespace": lambda inp: a.note.bind(SimpleNamespace(value=b.note.bind(inp))),
        "both `inp` itself": lambda inp: a.add.bind(inp, inp[0]),
        "more than one InputNode": lambda inp: a.add.bind(inp, InputNode()),
    }
    for cause, shape in shapes.items():
        with InputNode() as inp, pytest.raises(aiodag.GraphError, match=cause):
            aiodag.compile(shape(inp))
    with InputNode() as inp, pytest.raises(aiodag.GraphError, match="holds Ray actors"):
        aiodag.compile(a.add.bind(inp), launcher="local")
    with pytest.raises(aiodag.GraphError, match="takes a Ray actor's handle"):
        aiodag.attach(Plain())
