"""Whenever a GPU actor dies, its peers go on or are restarted, and never wait for it."""

import asyncio
import functools
import signal
import threading
import time

import pytest
import torch

import aiodag
from aiodag.collectives.communicator import Communicator
from aiodag.controller import process_groups
from aiodag.controller.workers import DEATH_SECONDS
from tests.gpu.actors import (
    FOR_EVER,
    OnGpu,
    by,
    compiled,
    kill,
    on_gpu,
    one_hop,
    pid_of,
    shared_blocks,
    watch_driver,
    watch_nccl,
)
from tests.support import until

pytestmark = pytest.mark.usefixtures("gpus")


@pytest.fixture
def short_patience(monkeypatch):
    """For tests in which a survivor may be restarted."""
    monkeypatch.setattr(process_groups, "ABORT_SECONDS", 2.0)


def dies_once_at_its_next_operation(journal):
    """After the journal says "armed". It gives the peer time to be inside its own half of the operation."""

    def before(operation):
        if "armed" in journal.entries and "died" not in journal.entries:
            journal.block_until("peer launched")
            journal.write("died")
            signal.raise_signal(signal.SIGKILL)

    return functools.partial(watch_nccl, before)


def notes_its_operations(journal):
    return functools.partial(watch_nccl, lambda _: "armed" in journal.entries and journal.write("peer launched"))


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
@pytest.mark.parametrize("victim", ["sender", "receiver"])
async def test_a_death_in_a_burst_gives_no_wrong_answer_and_leaves_no_memory(transport, victim, journal):
    def set_up():
        watch_driver()
        if "killed" in journal.entries:
            journal.block_until("burst over")

    actors = {name: on_gpu(name, set_up) for name in ("sender", "receiver")}
    (survivor,) = actors.keys() - {victim}
    async with compiled(one_hop(*actors.values(), transport)) as dag:
        pid = pid_of(dag, survivor)
        futures = [dag.execute(number, 1 << 20) for number in range(30)]
        await futures[2]
        journal.write("killed")
        kill(dag, victim)
        await until(lambda: not dag.stats().ready)
        for each in futures:  # Those that have not started would be a burst for the new peer.
            each.cancel()
        journal.write("burst over")
        results = await asyncio.gather(*futures, return_exceptions=True)
        lost = aiodag.ActorDiedError | asyncio.CancelledError
        assert all(isinstance(each, lost) or each == [at, at] for at, each in enumerate(results))
        assert (await dag.execute(5, 1), pid_of(dag, survivor)) == ([5, 5], pid)

        async def holds_only_what_the_new_peer_needs():
            needed = {"sender": (2, 0), "receiver": (0, 1)}[survivor] if transport == "cuda_ipc" else (0, 0)
            return await dag.call(actors[survivor].apply, shared_blocks) == [needed]

        await until(holds_only_what_the_new_peer_needs)


@pytest.mark.parametrize("transport", ["cuda_ipc", "nccl"])
async def test_a_sender_that_dies_before_its_tensor_is_complete_holds_nobody_up(transport, journal):
    a, b = on_gpu("a"), on_gpu("b")
    with aiodag.InputNode() as inp:
        graph = b.extremes.bind(by(transport, a.filled.bind(1, 8, inp)))
        a.note.bind(journal, "returned")
    async with compiled(graph) as dag:
        pid = pid_of(dag, "b")
        await dag.execute(0)
        endless = dag.execute(FOR_EVER)
        await until(lambda: len(journal.entries) == 2)
        kill(dag, "a")
        with pytest.raises(aiodag.ActorDiedError):
            await endless
        assert (await dag.execute(0), pid_of(dag, "b")) == ([1, 1], pid)


async def test_a_death_while_connecting_fails_the_start(journal, short_patience):
    journal.write("armed")
    a, b = on_gpu("a", notes_its_operations(journal)), on_gpu("b", dies_once_at_its_next_operation(journal))
    with pytest.raises(aiodag.ActorDiedError, match="the actor b died"):
        await compiled(one_hop(a, b, "nccl"))


async def test_a_death_while_connecting_again_is_survived(journal, short_patience):
    a, b = on_gpu("a", notes_its_operations(journal)), on_gpu("b", dies_once_at_its_next_operation(journal))
    async with compiled(one_hop(a, b, "nccl"), retries=1) as dag:
        assert await dag.execute(1, 1) == [1, 1]
        journal.write("armed")
        kill(dag, "b")
        await journal.sees("died")
        assert not dag.stats().ready
        assert await dag.execute(2, 1) == [2, 2]


@pytest.mark.parametrize("operation", ["transfer", "allreduce"])
async def test_a_method_that_waits_for_the_device_returns_when_a_peer_dies_in_an_operation(journal, operation):
    def synchronize():
        journal.write("peer launched")
        torch.cuda.synchronize()
        return "returned"

    a = on_gpu("a", dies_once_at_its_next_operation(journal))
    b = on_gpu(
        "b", functools.partial(watch_nccl, after=lambda _: "armed" in journal.entries and journal.write("spins"))
    )
    with aiodag.InputNode():
        # Each has a group of its own, and an abort of the idle one would wait for the kernel of the other.
        tensor = a.filled.bind(1, 1000)
        first = by("nccl", tensor) if operation == "transfer" else b.filled.bind(0, 1000)
        totals = aiodag.collective.allreduce.bind([b.echo.bind(first), a.echo.bind(tensor)])
        graph = b.extremes.bind(by("nccl", totals[1]))
    async with compiled(graph) as dag:
        pid = pid_of(dag, "b")
        await dag.execute()
        journal.write("armed")
        lost = dag.execute()
        await journal.sees("spins")
        assert await dag.call(b.apply, synchronize) == ["returned"]
        with pytest.raises(aiodag.ActorDiedError):
            await lost
        assert (await dag.execute(), pid_of(dag, "b")) == ([2 if operation == "transfer" else 1] * 2, pid)


def fails_once_at_its_next_operation(journal, then=lambda: None):
    def before(operation):
        if "armed" in journal.entries and "failed" not in journal.entries:
            then()
            journal.write("failed")
            raise RuntimeError("the connection was reset")

    return functools.partial(watch_nccl, before)


async def test_a_request_is_retried_when_nccl_notices_a_death_long_before_the_caller(journal):
    """A dying GPU process closes NCCL's sockets first, and then takes its time to free the device."""

    def freeze():
        journal.write("frozen")
        signal.raise_signal(signal.SIGSTOP)

    a = on_gpu("a", functools.partial(watch_nccl, lambda _: journal.entries == ["armed"] and freeze()))
    b = on_gpu("b", fails_once_at_its_next_operation(journal, lambda: journal.block_until("frozen")))
    async with compiled(one_hop(a, b, "nccl"), retries=1) as dag:
        journal.write("armed")
        future = dag.execute(3, 1)
        await journal.sees("failed")
        await asyncio.wait([future], timeout=3 * DEATH_SECONDS)
        kill(dag, "a")
        assert await future == [3, 3]


@pytest.mark.parametrize("halts_in_time", [True, False])
async def test_what_an_abort_leaves_in_a_peers_tensor_is_never_an_answer(journal, monkeypatch, halts_in_time):
    def slow_to_halt():
        watch_nccl(after=lambda _: "armed" in journal.entries and journal.write("spins"))
        stop = Communicator.stop
        Communicator.stop = lambda communicator: (time.sleep(0.3), stop(communicator))

    def read(tensor):
        journal.write("read")
        return tensor.tolist()

    monkeypatch.setattr(process_groups, "HALT_SECONDS", 30 if halts_in_time else 0)
    a, b = (
        on_gpu("a", fails_once_at_its_next_operation(journal, lambda: journal.block_until("spins"))),
        on_gpu("b", slow_to_halt),
    )
    with aiodag.InputNode():
        graph = b.apply.bind(read, by("nccl", a.filled.bind(1, 2)))
    async with compiled(graph) as dag:
        journal.write("armed")
        with pytest.raises(aiodag.CollectiveError, match="failed on a: RuntimeError: the connection was reset"):
            await dag.execute()
        assert not (halts_in_time and "read" in journal.entries)
        assert await dag.execute() == [1, 1]


async def test_closing_a_graph_does_not_restart_a_shared_actor_whose_abort_is_slow(journal, monkeypatch):
    monkeypatch.setattr(process_groups, "ABORT_SECONDS", 0.1)
    a, b = (
        on_gpu("a"),
        on_gpu("b", functools.partial(watch_nccl, lambda name: name == "abort" and journal.block_until("go"))),
    )
    async with compiled(one_hop(a, b, "nccl")) as closed, compiled(one_hop(a, b, None)) as other:
        pid = pid_of(other, "b")
        await closed.close()
        await until(lambda: not process_groups._closing)
        journal.write("go")
        assert (await other.execute(1, 1), pid_of(other, "b")) == ([1, 1], pid)


async def test_a_survivor_whose_abort_never_ends_is_restarted(journal, short_patience, caplog):
    def hang_in_the_first_abort(operation):
        if operation == "abort" and not journal.entries:
            journal.write("hangs")
            threading.Event().wait()

    a, b = on_gpu("a"), on_gpu("b", functools.partial(watch_nccl, hang_in_the_first_abort))
    async with compiled(one_hop(a, b, "nccl")) as dag:
        pid = pid_of(dag, "b")
        kill(dag, "a")
        await journal.sees("hangs")
        assert await dag.execute(2, 1) == [2, 2]
        assert pid_of(dag, "b") != pid
    assert "the actor b was stopped: it did not abort its NCCL operations within 2 s" in caplog.text


def look_up(index):
    """An index past the end is a device-side assert."""
    if index == "invalid":
        raise ValueError("an ordinary error")
    return torch.ones(4, device="cuda").index_select(0, torch.tensor([index], device="cuda"))


@aiodag.actor(num_gpus=0.25)
class Table(OnGpu):
    def plain(self, index):
        return look_up(index).item()

    async def coroutine(self, index):
        try:
            return look_up(index).item()
        except RuntimeError:
            raise LookupError("no word of the device") from None

    def stream(self, index):
        yield look_up(index).item()

    @aiodag.batch
    def batched(self, indexes):
        return [look_up(index).item() for index in indexes]

    def unread(self, index):
        return look_up(index)


@pytest.mark.parametrize("method", ["plain", "coroutine", "stream", "batched", "unread"])
async def test_an_actor_is_restarted_after_a_device_side_assert_and_not_after_other_errors(method, caplog):
    with aiodag.InputNode() as inp:
        graph = getattr(Table.bind(), method).bind(inp)
        if method == "unread":  # It returns before the assert, which only the transfer meets.
            graph = on_gpu("b").apply.bind(float, by("auto", graph))
    async with compiled(graph) as dag:
        pid = pid_of(dag, "Table")
        with pytest.raises(ValueError, match="ordinary"):
            await dag.execute("invalid")
        assert (await dag.execute(3) in (1, [1]), pid_of(dag, "Table")) == (True, pid)
        with pytest.raises((RuntimeError, LookupError, aiodag.AiodagError)):
            await dag.execute(1000)
        await until(lambda: pid_of(dag, "Table") != pid and dag.stats().ready)
        assert await dag.execute(3) in (1, [1])
    assert "the actor Table was stopped: its CUDA context is dead" in caplog.text
