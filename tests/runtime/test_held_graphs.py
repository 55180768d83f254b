"""Graphs among an actor's constructor arguments."""

import asyncio
import os
import signal

import numpy
import pytest

import aiodag
from tests.kit import Kit
from tests.runtime.versions import Holder, Model, one_stage, pipeline, with_state
from tests.support import until


@aiodag.flow(model=pipeline("in a flow"))
async def twice(model, seen):
    return await model.execute(await model.execute(seen))


@pytest.mark.every_launcher
async def test_an_actor_executes_streams_and_opens_sequences(compiled, journal):
    model = Model.bind("v1")
    holder = Holder.bind(with_state(model), [one_stage(model, "count")], journal)
    with aiodag.InputNode() as inp:
        streams = [aiodag.whole(holder.steps.bind(inp[0])), aiodag.whole(holder.items.bind(inp[0]))]
        graph = aiodag.MultiOutputNode([*streams, holder.once.bind(inp[1])[0]])
    async with compiled(graph) as dag:
        for steps, items, (large,) in await asyncio.gather(*(dag.execute(3, numpy.ones(100_000)) for _ in range(10))):
            assert (steps, items, large.sum()) == ([[0], [0, 1], [0, 1, 2]], [(n, "v1") for n in range(3)], 100_000)
        await until(lambda: dag.stats().nodes["Holder/graph/Model.remember"].calls == 40)
        assert dag.stats().actors["Model"].calls >= 40
        assert "Holder holds others[0]: graph" in str(dag.plan)
        assert "n1 <--> n_g0" in dag.plan.mermaid()
    assert journal.entries == ["last word [0]"]


async def test_flows_and_holders_can_be_held_and_everything_can_be_scaled(compiled):
    inner = Holder.options(name="inner").bind(twice)
    async with compiled(one_stage(Holder.options(name="outer").bind(one_stage(inner, "once")), "once")) as dag:
        for name, count in [("first", 2), ("inner", 2), ("first", 1), ("last", 0), ("inner", 1)]:
            futures = [dag.execute([number]) for number in range(20)]
            await dag.scale(name, count)
            assert await asyncio.gather(*futures) == [[number, *["in a flow"] * 4] for number in range(20)]


async def test_its_requests_are_cancelled_with_the_call_or_the_death_of_their_maker(compiled, journal):
    with aiodag.InputNode() as inp:
        hanging = Kit.bind().hang.bind(journal, inp)
    async with compiled(one_stage(Holder.bind(hanging), "leave_running")) as dag:
        future = dag.execute(1)
        await journal.sees("waiting 1")
        future.cancel()
        await journal.sees("cancelled 1")
        future = dag.execute(2)
        await journal.sees("waiting 2")
        os.kill(dag.stats().actors["Holder"].pid, signal.SIGKILL)
        with pytest.raises(aiodag.ActorDiedError):
            await future
        await journal.sees("cancelled 2")
        future = dag.execute(3)
        await journal.sees("waiting 3")
        future.cancel()
        assert dag.stats().actors["Kit"].restarts == 0


async def test_the_death_of_a_held_actor_reaches_the_caller_and_it_comes_back(compiled):
    with aiodag.InputNode() as inp:
        inner = Kit.bind().apply.bind(inp, 1)
    async with compiled(one_stage(Holder.bind(inner), "once")) as dag:
        with pytest.raises(aiodag.ActorDiedError, match="Kit died"):
            await dag.execute(os._exit)
        assert await dag.execute(str) == "1"
        assert dag.stats().actors["Holder"].restarts == 0


@pytest.mark.parametrize("overlap", [True, False])
async def test_a_holder_is_kept_only_if_all_that_it_holds_is(compiled, overlap):
    def build(version, other):
        holder = Holder.bind(pipeline(version))
        with aiodag.InputNode() as inp:
            return Model.bind(other).tag.bind(holder.once.bind(inp))

    async with compiled(build("v1", "a")) as dag:
        before = dag.stats().actors["Holder"].pid
        await dag.update(build("v1", "b"), overlap=overlap)
        assert (await dag.execute([]), dag.stats().actors["Holder"].pid) == (["v1", "v1", "b"], before)
        await dag.update(build("v2", "b"), overlap=overlap)
        assert await dag.execute([]) == ["v2", "v2", "b"]


async def test_a_held_graph_may_have_a_barrier(compiled):
    a, b = Kit.bind(), Kit.bind()
    with aiodag.InputNode() as inp:
        inner = aiodag.MultiOutputNode(aiodag.collective.barrier.bind([a.echo.bind(inp), b.add.bind(inp)]))
    async with compiled(one_stage(Holder.options(replicas=2).bind(inner), "once")) as dag:
        assert await asyncio.gather(*map(dag.execute, range(20))) == [[n, n + 1] for n in range(20)]


async def test_holders_that_name_each_other_for_a_barrier_stop_before_their_graphs(compiled, journal):
    team, held = [], with_state(Model.bind("v1"))
    team += [Holder.bind(held, team, journal), Holder.bind(held, team, journal)]
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([each.once.bind(inp) for each in team])
    async with compiled(graph) as dag:
        assert [each[0] for each in await dag.execute(1)] == [[1], [1]]
    assert journal.entries == ["last word [0]"] * 2


async def test_what_cannot_work_is_refused(compiled):
    graphs = []
    selfish = Holder.bind(graphs)
    graphs.append(graph := one_stage(selfish, "once"))
    with pytest.raises(aiodag.GraphError, match="holds Holder itself"):
        compiled(graph)
    with aiodag.InputNode() as inp, pytest.raises(aiodag.GraphError, match="end that graph's `with` block first"):
        Holder.bind(Model.bind().who.bind(inp))
    with pytest.raises(aiodag.GraphError, match="has ranks"):
        compiled(one_stage(Holder.options(ranks=2).bind(pipeline("v1")), "misuse"))
    async with compiled(one_stage(Holder.bind(Model.bind()), "misuse")) as dag:
        with pytest.raises(aiodag.GraphError, match="pass a graph"):
            await dag.execute(0)
    async with compiled(one_stage(Holder.bind(one_stage(Model.bind())), "attempt")) as dag:
        for method, cause in [("scale", "a graph inside an actor has no scale"), ("update", "cannot be updated here")]:
            with pytest.raises(aiodag.GraphError, match=cause):
                await dag.execute(method)


@aiodag.actor
class SlowToRestart:
    def __init__(self, journal):
        journal.write("starting")
        if journal.entries.count("starting") > 1:
            journal.block_until("go")

    def echo(self, value):
        return value


class SlowToArrive:
    """As a constant of a graph, it holds up the graph's installation on its actor."""

    def __init__(self, journal):
        self.journal = journal

    def __setstate__(self, state):
        vars(self).update(state)
        if f"hold up {os.getpid()}" in self.journal.entries:
            self.journal.write("arriving")
            self.journal.block_until("dead")


async def test_a_new_replica_of_a_holder_waits_for_a_held_actor_that_dies_meanwhile(compiled, journal):
    with aiodag.InputNode() as inp:
        held = Kit.bind().echo.bind([SlowToRestart.bind(journal).echo.bind(inp), SlowToArrive(journal)])[0]
    holder = Holder.bind(held)
    async with compiled(one_stage(holder, "once")) as dag:
        before = set(handlers := dag._versions.current.own_controller.offer.pool.deployments)
        journal.write(f"hold up {dag.stats().actors['Kit'].pid}")
        scaling = asyncio.create_task(dag.scale(holder, 2))
        await journal.sees("arriving")
        (opening,) = [handlers[number].__self__ for number in handlers.keys() - before]
        await until(lambda: opening.members)
        os.kill(dag.stats().actors["SlowToRestart"].pid, signal.SIGKILL)
        await until(lambda: journal.entries.count("starting") == 2)
        journal.write("dead")
        await until(lambda: not opening._steps)  # Only the actor that is restarting lacks the graph now.
        journal.write("go")
        await scaling
        assert (await dag.execute(5), dag.stats().actors["Holder"].ready_replicas) == (5, 2)
