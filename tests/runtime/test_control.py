"""Control never waits for user code, and `call_timeout` covers all of that code."""

import asyncio
import contextlib
import ctypes
import importlib
import os
import signal
import sys
import time

import pytest

import aiodag
from aiodag import native
from aiodag.worker.host import control
from tests.kit import Kit
from tests.support import is_running, until


@pytest.mark.every_launcher
async def test_a_long_def_delays_no_restart_no_metric_and_no_other_graph(compiled, launcher, journal):
    busy, other = Kit.options(name="busy").bind(), Kit.options(name="other", call_timeout=0.5).bind()
    with aiodag.InputNode() as inp:
        graph = other.apply.bind(inp.last, busy.apply.bind(inp.first))
    with aiodag.InputNode():
        blocking = busy.block.bind(journal, busy.pid.bind())
    with aiodag.InputNode():
        later = busy.add.bind(1)
    async with compiled(graph) as dag, compiled(blocking) as blocked:
        if launcher == "inline":  # A thread cannot be killed, so it is left behind.
            stuck = dag.execute(first=int, last=lambda _: journal.block_until("go"))
            await until(lambda: stuck.done() or dag.stats().nodes["other.apply"].calls)
        future = blocked.execute()
        await until(lambda: journal.entries)
        if launcher != "inline":
            os.kill(dag.stats().actors["other"].pid, signal.SIGKILL)
        await until(lambda: dag.stats().actors["other"].restarts and dag.stats().ready)
        assert await dag.call(other.echo, 1) == [1]
        await until(lambda: [node.calls for node in blocked.stats().nodes.values()] == [1, 1])
        async with compiled(later) as opened:
            waiting = [opened.execute(), dag.execute(first=int, last=str)]
            assert not future.done()
            journal.write("go")
            assert await asyncio.gather(*waiting) == [2, "0"]
        await future
        if launcher == "inline":
            assert isinstance(stuck.exception(), aiodag.ActorDiedError)


def hang(*_):
    time.sleep(600)


class Stuck:
    close = hang


class StuckAsync:
    async def close(self):
        await asyncio.sleep(600)


class StuckWhenUnpickled:
    def __reduce__(self):
        return hang, ()


@aiodag.actor
class Hanging(Kit):
    def items(self):
        try:
            yield from range(1000)
        finally:
            hang()

    @aiodag.batch(max_cost=1, cost=hang)
    def costly(self, values):
        return values


async def leave_a_stream(dag, _):
    async with contextlib.aclosing(dag.stream()) as stream:
        await anext(stream)


async def end_a_sequence(dag, _):
    async with dag.sequence() as sequence:
        await sequence.execute()


async def call(dag, actor):
    with pytest.raises(aiodag.ActorDiedError):
        await dag.call(actor.apply, hang)


async def execute(dag, _):
    with pytest.raises(aiodag.ActorDiedError):
        await dag.execute()


async def send_what_hangs(dag, actor):
    await dag.call(actor.apply, lambda: setattr(control, "_STALL_GRACE_SECONDS", 0))
    with pytest.raises(aiodag.ActorDiedError):
        await dag.call(actor.echo, StuckWhenUnpickled())


HANGS = {
    "Hanging.items ran past": (lambda actor: actor.items.bind(), leave_a_stream),
    "Stuck.close ran past": (lambda actor: actor.apply.bind(id, aiodag.State(Stuck)), end_a_sequence),
    "StuckAsync.close ran past": (lambda actor: actor.apply.bind(id, aiodag.State(StuckAsync)), end_a_sequence),
    "Hanging.apply ran past": (lambda actor: actor.pid.bind(), call),
    "Hanging.costly ran past": (lambda actor: actor.costly.bind(1), execute),
    "Hanging.echo ran past": (lambda actor: actor.echo.bind(aiodag.State(hang)), execute),
    "code outside any call blocked its loop past": (lambda actor: actor.pid.bind(), send_what_hangs),
}


async def test_call_timeout_covers_all_user_code(caplog, preload):
    async def check(cause, bind, provoke):
        actor = Hanging.bind()
        with aiodag.InputNode():
            graph = bind(actor)
        async with aiodag.compile(graph, launcher="local", call_timeout=1) as dag:
            await provoke(dag, actor)
            await until(lambda: dag.stats().actors["Hanging"].restarts)
            assert await dag.call(actor.echo, 1) == [1]
        assert f"{cause} its call_timeout of 1 s" in caplog.text

    preload("psutil", "pytest")
    await asyncio.gather(*(check(cause, *each) for cause, each in HANGS.items()))


async def test_a_stopped_actor_that_holds_up_its_neighbours_restart_is_restarted_too():
    with aiodag.InputNode() as inp:
        graph = Kit.options(name="b").bind().echo.bind(Kit.options(name="a").bind().echo.bind(inp))
    async with aiodag.compile(graph, launcher="local", call_timeout=0.5) as dag:
        os.kill(dag.stats().actors["b"].pid, signal.SIGSTOP)
        os.kill(dag.stats().actors["a"].pid, signal.SIGKILL)
        await until(lambda: all(actor.restarts for actor in dag.stats().actors.values()))
        assert await dag.execute(1) == 1


async def test_a_call_that_is_starting_ends_with_its_graph():
    actor = Kit.bind()
    with aiodag.InputNode():
        graph = actor.pid.bind()
    for turns in range(1, 6):
        with contextlib.suppress(KeyError):
            async with aiodag.compile(graph, launcher="local") as dag:
                pid, calling = await dag.execute(), asyncio.create_task(dag.call(actor.apply_async, asyncio.sleep, 600))
                for _ in range(turns):
                    await asyncio.sleep(0)
                raise KeyError
        with pytest.raises(aiodag.ClosedError):
            await calling
        assert not is_running(pid)


@aiodag.actor
class Profiled:
    def start(self):
        def note(frame, event, _):
            if event == "call" and frame.f_globals["__name__"].startswith("aiodag."):
                self.entered.add(frame.f_code)

        self.entered = set()
        sys.setprofile(note)

    def take(self, first, second):
        """Gives what was entered between the last call and this one, which is one whole round."""
        entered, self.entered = self.entered, set()
        return sorted(code.co_qualname for code in entered)


async def test_a_plain_call_enters_few_functions_in_its_actor_and_no_interpreted_one_if_it_is_compiled():
    actor = Profiled.bind()
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(actor.take.bind(Kit.bind().echo.bind(inp), second=inp))
    async with aiodag.compile(graph, launcher="local") as dag:
        await dag.call(actor.start)
        rounds = sorted([await dag.execute(1) for _ in range(50)], key=len)
    usual = rounds[len(rounds) // 2]  # Now and then a probe falls into a round.
    if "aiodag" in native.uncompiled:
        assert {"Link.read", "Link.flush"} <= set(usual) and len(usual) <= 40, usual
    else:
        assert usual == []


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.mark.slow
async def test_calls_that_hold_the_gil_one_after_another_are_not_taken_for_one_stuck_call():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(Kit.bind().apply.bind(hold_the_gil, inp))
    async with aiodag.compile(graph, launcher="local", call_timeout=1.5) as dag:
        assert await asyncio.gather(*map(dag.execute, [0.9] * 8)) == [None] * 8


async def test_a_module_that_a_constant_brings_is_imported_on_the_actors_thread(tmp_path, monkeypatch):
    (tmp_path / "notes_its_thread.py").write_text(
        "import threading\nTHREAD = threading.get_ident()\ndef is_here():\n    return THREAD == threading.get_ident()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "notes_its_thread", None)
    del sys.modules["notes_its_thread"]
    with aiodag.InputNode():
        graph = Kit.bind().apply.bind(importlib.import_module("notes_its_thread").is_here)
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute()


class ExitsWhenUnpickled:
    def __reduce__(self):
        return sys.exit, (2,)


async def test_a_constant_that_exits_when_it_is_loaded_fails_the_opening():
    with aiodag.InputNode():
        graph = Kit.bind().echo.bind(ExitsWhenUnpickled())
    with pytest.raises(RuntimeError, match=r"SystemExit\(2\)"):
        await aiodag.compile(graph, launcher="local")


async def test_a_graceful_close_waits_for_a_call_that_is_starting(compiled, kits):
    with aiodag.InputNode():
        graph = kits[0].pid.bind()
    async with compiled(graph) as dag:
        calling = asyncio.create_task(dag.call(kits[0].add, 1))
        await asyncio.sleep(0)
    assert await calling == [2]
