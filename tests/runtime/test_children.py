"""Actors and callers that start processes and loops of their own."""

import asyncio
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import time
import weakref
from multiprocessing import shared_memory

import numpy
import psutil
import pytest
import uvloop

import aiodag
from tests.kit import Kit
from tests.support import PATIENCE, is_running, until

FORK = multiprocessing.get_context("fork")


@aiodag.actor
class Forker:
    def __init__(self):
        self.go, self.means = FORK.Event(), FORK.Queue()

    def average_later(self, array):
        for _ in range(2):
            FORK.Process(target=self._average, args=(array,)).start()
            array += 10

    def _average(self, array):
        self.go.wait()
        self.means.put(float(array.mean()))

    def collect(self, count):
        self.go.set()
        return sorted(self.means.get(timeout=PATIENCE) for _ in range(count))


def mean_after_a_childs_write(array):
    child = FORK.Process(target=array.fill, args=(-1,))
    child.start()
    child.join()
    assert child.exitcode == 0
    return array.mean()


async def test_a_forked_child_keeps_a_large_value_as_it_was_at_the_fork():
    forker = Forker.bind()
    with aiodag.InputNode() as inp:
        graph = forker.average_later.bind(inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        for value in range(4):
            await dag.execute(numpy.full(100_000, value))
        assert await dag.call(forker.collect, 8) == [[0, 1, 2, 3, 10, 11, 12, 13]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
async def test_a_forked_childs_writes_reach_neither_an_actor_nor_the_caller():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().apply.bind(inp[0], inp[1])
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute(mean_after_a_childs_write, numpy.full(100_000, 7)) == 7
        assert mean_after_a_childs_write(await dag.execute(numpy.ones, 100_000)) == 1


def fork_natively():
    """As a C library does: no hook of Python's runs, so the child keeps every socket."""
    if not (pid := ctypes.PyDLL(None).fork()):
        os.setsid()
        time.sleep(PATIENCE)
        os._exit(0)
    return pid


@pytest.mark.every_launcher
async def test_a_child_that_holds_an_actors_sockets_does_not_hide_its_death(launcher, journal):
    if launcher == "inline":
        pytest.skip("a thread cannot be killed")
    first, last = Kit.options(name="first").bind(), Kit.options(name="last").bind()
    with aiodag.InputNode() as inp:
        graph = last.hang.bind(journal, first.echo.bind(inp))
    async with aiodag.compile(graph, launcher=launcher, max_inflight=1) as dag:
        (child,) = await dag.call(first.apply, fork_natively)
        try:
            lost = dag.execute(1)
            await journal.sees("waiting 1")
            os.kill(dag.stats().actors["first"].pid, signal.SIGKILL)
            with pytest.raises(aiodag.ActorDiedError):
                await lost
            journal.write("go")
            assert await dag.execute(2) == 2
            assert is_running(child)
        finally:
            os.kill(child, signal.SIGKILL)


@aiodag.actor
class Sharer:
    def __init__(self):
        self.memory = shared_memory.SharedMemory(create=True, size=4096)

    def path(self):
        return f"/dev/shm/{self.memory.name}"


@pytest.mark.every_launcher
async def test_an_actors_shared_memory_is_removed_when_it_ends(launcher):
    if launcher == "inline":
        pytest.skip("the memory is the caller's")
    with aiodag.InputNode():
        graph = Sharer.bind().path.bind()
    async with aiodag.compile(graph, launcher=launcher) as dag:
        if launcher == "local":  # Ray kills what a dead actor had started, the resource tracker included.
            killed = await dag.execute()
            os.kill(dag.stats().actors["Sharer"].pid, signal.SIGKILL)
            await until(lambda: not os.path.exists(killed) and dag.stats().actors["Sharer"].restarts)
        stopped = await dag.execute()
        assert os.path.exists(stopped)
    await until(lambda: not os.path.exists(stopped))


def terminate_children():
    forked, run = FORK.Process(target=time.sleep, args=(600,)), subprocess.Popen(["sleep", "600"])
    forked.start()
    forked.terminate()
    run.terminate()
    forked.join(PATIENCE)
    return forked.exitcode, run.wait(PATIENCE)


async def test_a_signal_to_the_whole_service_spares_the_actors_but_not_their_children():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().apply.bind(inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        actor = psutil.Process(dag.stats().actors["Kit"].pid)
        for process in (actor, actor.parent()):
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)
        assert await dag.execute(terminate_children) == (-signal.SIGTERM, -signal.SIGTERM)
        assert await dag.execute(os.getpid) == actor.pid
        assert is_running(actor.ppid())


async def test_a_child_that_ignores_sigterm_still_ends_with_its_actor():
    def start():
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 600"], stdout=subprocess.PIPE)
        child.stdout.readline()
        return child.pid

    with aiodag.InputNode():
        graph = Kit.bind().apply.bind(start)
    async with aiodag.compile(graph, launcher="local") as dag:
        pid = await dag.execute()
    await until(lambda: not is_running(pid))


async def seven():
    return await asyncio.create_task(asyncio.sleep(0, 7))


def blocking_wrappers():
    with asyncio.Runner() as runner:
        results = [asyncio.run(seven()), uvloop.run(seven()), runner.run(seven())]
    loop = asyncio.new_event_loop()
    results += [loop.run_until_complete(seven()), asyncio.get_event_loop().run_until_complete(seven())]
    loop.close()
    return results


@aiodag.actor
class Blocking:
    def __init__(self):
        self.loaded = blocking_wrappers()
        self.task = asyncio.create_task(seven())

    def items(self):
        yield self.loaded
        yield blocking_wrappers()

    def plain(self, item):
        return item + blocking_wrappers()

    async def finish(self, item):
        return [*item, await self.task]


@pytest.mark.every_launcher
async def test_plain_code_can_run_a_loop_of_its_own_and_still_use_the_actors(compiled):
    blocking = Blocking.bind()
    with aiodag.InputNode():
        graph = blocking.finish.bind(blocking.plain.bind(blocking.items.bind()))
    async with compiled(graph) as dag:
        assert await dag.execute() == [[7] * 11] * 2
        assert await dag.call(blocking.plain, []) == [[7] * 5]


async def test_a_graph_that_is_dropped_closes_itself_once_its_work_has_ended(journal):
    def build():
        with aiodag.InputNode() as inp:
            return Kit.bind().hang.bind(journal, inp)

    gc.disable()
    try:
        dag = await aiodag.compile(build(), launcher="local")
        first, future = dag.stats().actors["Kit"].pid, dag.execute(1)
        dag = await aiodag.compile(build(), launcher="local")
        second, sequence = dag.stats().actors["Kit"].pid, dag.sequence()
        del dag
        journal.write("go")
        assert await future == 1
        await until(lambda: not is_running(first))
        assert await sequence.execute(2) == 2
        del sequence
        await until(lambda: not is_running(second))
    finally:
        gc.enable()


async def test_a_forked_child_that_returns_from_the_method_spoils_no_result(journal):
    def fork_and_return(number):
        if number == 2 and not os.fork():
            journal.block_until("go")
            weakref.finalize(result := numpy.zeros(100_000), os._exit, 0)
            journal.write(os.getpid())
            return result
        return numpy.full(100_000, float(number))

    with aiodag.InputNode() as inp:
        graph = Kit.bind().apply.bind(fork_and_return, inp)
    async with aiodag.compile(graph, launcher="local") as dag:
        results = [await dag.execute(1), await dag.execute(2)]
        journal.write("go")
        await until(lambda: len(journal.entries) == 2 and not is_running(int(journal.entries[1])))
        results.append(await dag.execute(3))
    assert [set(each) for each in results] == [{1}, {2}, {3}]
