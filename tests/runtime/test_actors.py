"""Starting, sharing, stopping and losing actors."""

import asyncio
import contextvars
import os
import signal
import threading

import numpy
import pytest

import aiodag
from tests.kit import Kit
from tests.support import idle, is_running, until

pytestmark = pytest.mark.every_launcher


@pytest.fixture
def separate_processes(launcher):
    if launcher == "inline":
        pytest.skip("inline actors have no process of their own")


def one_call(method):
    with aiodag.InputNode():
        return method.bind()


async def test_methods_see_what_the_constructor_set_up(compiled, launcher):
    @aiodag.actor(threads=2)
    class Configured:
        def __init__(self, name):
            import torch

            torch.set_grad_enabled(False)
            self.local, self.variable = threading.local(), contextvars.ContextVar("name")
            self.local.name = name
            self.variable.set(name)

        def look(self):
            import torch

            return self.local.name, self.variable.get(), torch.is_grad_enabled(), torch.get_num_threads()

    async with compiled(one_call(Configured.bind("set").look)) as dag:
        *seen, threads = await dag.execute()
    assert seen == ["set", "set", False]
    assert threads == 2 or launcher == "inline"


async def test_an_actor_starts_with_its_first_graph_and_stops_with_its_last(compiled, journal):
    @aiodag.actor
    class Managed:
        count = 0

        async def __aenter__(self):
            await asyncio.sleep(0.01)
            journal.write("entered")

        async def __aexit__(self, *_):
            await asyncio.sleep(0.01)
            journal.write("exited")

        def next(self):
            self.count += 1
            return self.count

    actor = Managed.bind()
    first, second = await asyncio.gather(compiled(one_call(actor.next)), compiled(one_call(actor.next)))
    assert journal.entries == ["entered"]
    assert await first.execute() == 1
    await first.close()
    assert await second.execute() == 2
    await second.close()
    assert journal.entries == ["entered", "exited"]
    async with compiled(one_call(actor.next)) as third:
        assert await third.execute() == 1


async def test_a_constructor_that_raises_fails_compile_with_its_error(compiled):
    @aiodag.actor
    class Broken:
        def __init__(self):
            raise FileNotFoundError("no weights")

        def run(self, value): ...

    with aiodag.InputNode() as inp:
        graph = Broken.bind().run.bind(Kit.bind().echo.bind(inp))
    with pytest.raises(FileNotFoundError, match="no weights") as caught:
        await compiled(graph)
    assert "Broken" in caught.value.__notes__[0]


async def test_asking_for_more_gpus_than_exist_fails_compile(compiled, separate_processes):
    with pytest.raises(aiodag.GraphError, match=r"Kit.*64"):
        await compiled(one_call(Kit.options(num_gpus=64).bind().pid))


async def test_what_cannot_be_pickled_fails_compile(compiled, kits):
    with aiodag.InputNode():
        graph = kits[0].echo.bind(threading.Lock())
    with pytest.raises(aiodag.GraphError, match=r"constant bound on a .*lock"):
        await compiled(graph)


async def test_cancelling_compile_leaves_nothing_running(compiled, journal):
    @aiodag.actor
    class Slow:
        async def __aenter__(self):
            journal.write("entering")
            await asyncio.sleep(3600)

        async def __aexit__(self, *_): ...

        def run(self): ...

    opening = asyncio.ensure_future(compiled(one_call(Slow.bind().run)))
    await journal.sees("entering")
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening


async def test_graphs_that_share_an_actor_must_share_a_launcher(kits, launcher):
    with pytest.raises(aiodag.GraphError, match=f"a is running with the {launcher} launcher"):
        await aiodag.compile(one_call(kits[0].pid), launcher="local" if launcher == "inline" else "inline")


async def test_an_actor_that_dies_while_it_starts_fails_compile(compiled, separate_processes):
    @aiodag.actor
    class Crashing:
        def __init__(self):
            os._exit(3)

        def run(self): ...

    with pytest.raises(aiodag.ActorDiedError, match="Crashing"):
        await compiled(one_call(Crashing.bind().run))


@pytest.mark.parametrize("victim", ["Kit", "Kit_2", "Kit_3"])
async def test_a_death_fails_everything_in_flight(compiled, separate_processes, journal, victim):
    a, b, c = (Kit.options(max_restarts=0).bind() for _ in range(3))
    with aiodag.InputNode() as inp:
        graph = c.hang.bind(journal, b.apply.bind(len, a.echo.bind(inp)))
    async with compiled(graph, max_inflight=8) as dag:
        futures = [dag.execute(numpy.zeros(8 << 20, "u1")) for _ in range(20)]
        stream = dag.stream("")
        await journal.sees(f"waiting {8 << 20}")
        os.kill(dag.stats().actors[victim].pid, signal.SIGKILL)
        for waiting in (*futures, anext(stream)):
            with pytest.raises(aiodag.ActorDiedError, match=f"{victim} died"):
                await waiting
        with pytest.raises(aiodag.ActorDiedError):
            await dag.execute("")
        assert not dag.stats().ready
        await idle(dag)


async def test_a_death_is_noticed_while_a_survivor_is_busy_and_a_forked_child_lives(
    compiled, separate_processes, journal
):
    def fork():
        if not os.fork():
            journal.block_until("go")
            os._exit(0)

    a, b = Kit.bind(), Kit.options(max_restarts=0).bind()
    with aiodag.InputNode() as inp:
        graph = b.echo.bind(a.block.bind(journal, inp))
    async with compiled(graph, max_inflight=1) as dag:
        await dag.call(b.apply, fork)
        futures = [dag.execute(1), dag.execute(2)]
        await journal.sees("blocked 1")
        os.kill(dag.stats().actors["Kit_2"].pid, signal.SIGKILL)
        results = await asyncio.gather(*futures, return_exceptions=True)
        assert [type(each) for each in results] == [aiodag.ActorDiedError] * 2
        journal.write("go")


async def test_closing_does_not_wait_for_a_def_that_nobody_wants(compiled, separate_processes, journal):
    with aiodag.InputNode() as inp:
        graph = Kit.bind().block.bind(journal, inp)
    dag = await compiled(graph)
    future = dag.execute(1)
    await journal.sees("blocked 1")
    await dag.close(timeout=0)
    assert isinstance(future.exception(), aiodag.ClosedError)
    await until(lambda: not is_running(dag.stats().actors["Kit"].pid))


async def test_ray_options_reach_ray_and_auto_picks_it(ray_cluster):
    import ray

    options = {"name": "named-in-ray", "runtime_env": {"env_vars": {"GREETING": "hello"}}}
    with aiodag.InputNode():
        graph = Kit.options(ray_options=options).bind().apply.bind(os.getenv, "GREETING")
    async with aiodag.compile(graph) as dag:
        assert await dag.execute() == "hello"
        assert ray.get_actor("named-in-ray")
