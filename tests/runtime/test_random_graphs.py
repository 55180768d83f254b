"""Random graphs, placements, errors, cancellations and deaths give what evaluating the calls one by one gives."""

import asyncio
import os
import random

import numpy
import pytest

import aiodag
from aiodag.transport import handover
from tests.runtime import keeping
from tests.runtime.random_graphs import ALL, METHODS, REPLICAS, Evaluation, build, draw, live_inputs
from tests.runtime.random_methods import LARGE, Fate, Planned, Random, change, summary, value_of
from tests.support import idle, until

SEEDS = int(os.environ.get("AIODAG_TEST_SEEDS", 80))
REQUESTS = 12
FEATURES = {
    *METHODS,
    *(f"{method} of items" for method in METHODS if method != "fold"),
    *(f"{method} of several calls" for method in ("batch", "async_batch")),
    *(f"{method} that changes its arguments and is tried one by one" for method in ("batch", "async_batch")),
    *("a skipped call", "a skipped item", "a skipped generator"),
    *("either that passes over a skip", "either of items that passes over a skip"),
    *("a value changed on the same actor", "a value changed on another actor", "a changed item"),
    *("large array", "large bytes", "replicas", "no replicas", "ordered", "an error", "a retry"),
    *("a buffer that was handed on", "a buffer with two readers", "a buffer whose sender died"),
    *("live", "a priority"),
    *(f"{method} that is spread" for method in ("coroutine", "generator", "async_generator", "batch", "async_batch")),
    "a new buffer in an argument's slab",
    *("a change of scale", "an update", "an update without overlap", "a graph inside an actor"),
    *(f"a buffer kept {way}" for way in keeping.WAYS),
}


def draw_options(rng, specs):
    retries = rng.choice([0] * 12 + [1, 2])
    may_order = not retries and not any("batch" in each.method or each.is_spread for each in specs)
    return {"retries": retries, "ordered": may_order and rng.random() < 0.4, "max_inflight": rng.choice([1, 4, 256])}


def take(result, held):
    """Gives the result's summary. Its cargoes are overwritten, which no actor may notice, and are then held."""
    found = summary(result)
    for cargo in cargoes(result):
        cargo[:] = len(held) % 128 * 2
        held.append(cargo)
    return found


def cargoes(result):
    if type(result) is list:
        return [cargo for each in result for cargo in cargoes(each)]
    return [result["cargo"]] if type(result) is dict and result["cargo"] is not None else []


async def check_request(dag, specs, outputs, rng, died, held):
    """Gives the features that a checked answer depended on. With `died`, one of its calls kills its actor."""
    n = rng.randrange(1, 1000, 2)  # Odd, because only results can skip.
    cargo = numpy.full(LARGE, n % 256, "u1") if n % 3 == 0 or died else None
    x = value_of(n, is_large=rng.random() < 0.2, cargo=cargo)
    failing = rng.randrange(len(specs)) if rng.random() < 0.25 and not died else None
    delay = rng.random() * 0.01 if rng.random() < 0.3 and not died else None
    streamed = rng.random() < 0.5
    fate = Fate(failing, rng.choice([outputs[-1], rng.randrange(len(specs))]) if died else None, died)
    # A stream whose readers leave early may stop before the item that would have failed.
    may_stop_early = any(each.method == "fold" and each.call.most < ALL for each in specs)
    evaluation = Evaluation(specs, outputs, x, Fate())
    expected = summary(evaluation.answer)
    try:
        if failing is not None:
            Evaluation(specs, outputs, x, Fate(failing))
        fails = False
    except Planned:
        fails = True
    aiodag.request_id.set(f"request {x['n']}" if rng.random() < 0.5 else None)  # Each runs in a task of its own.
    aiodag.priority.set(rng.choice([0, 0, 0, -1, 2]))
    delivered, live = [], live_inputs(specs, x, fate)
    try:
        async with asyncio.timeout(delay):
            inputs = {"x": x, "fate": fate, **live}
            request = (dag.stream if streamed else dag.execute)(**{e.name: inputs[e.name] for e in dag.plan.inputs})
            change(x)
            if streamed:
                async for item in request:
                    delivered.append(take(item, held))
            answer = take(await request, held) if not streamed else delivered if dag.plan.streams else delivered[0]
    except TimeoutError:
        assert delay is not None
        seen = set()
    except aiodag.ActorDiedError:
        # Only a stream that has delivered an item is not run again, and a skipped one counts.
        # Nor is a request that has read its live input, or an item of a generator that is spread.
        cannot_repeat = live or any(each.is_spread and "generator" in each.method for each in specs)
        assert cannot_repeat or (streamed and dag.plan.streams and (delivered or evaluation.starts_with_skip))
        seen = {"a lost stream"}
    except Planned as error:
        assert fails and error.args == (failing,)
        seen = {"an error"}
    else:
        assert not fails or (may_stop_early and specs[failing].is_stream)
        assert answer == expected
        seen = evaluation.seen | ({"a priority"} if aiodag.priority.get() else set())
        return seen | ({"a retry"} if died and died.exists() else set())
    assert not delivered or delivered == (expected[: len(delivered)] if dag.plan.streams else [expected])
    return seen


async def check_graph(dag, specs, outputs, rng, deaths, changing):
    killers = dict(zip(rng.sample(range(REQUESTS), len(deaths)), deaths, strict=True))
    held = []
    checks = [
        check_request(dag, specs, outputs, random.Random(rng.random()), killers.get(n), held) for n in range(REQUESTS)
    ]
    seen = set().union(*await asyncio.gather(*checks, changing))
    assert "a lost stream" not in seen or any(each.exists() for each in deaths)
    await idle(dag)
    marks = {id(cargo): index % 128 * 2 for index, cargo in enumerate(held)}  # Parts of one result may share a cargo.
    assert all((cargo == marks[id(cargo)]).all() for cargo in held)
    if held and any(each.exists() for each in deaths):
        seen.add("a buffer whose sender died")
    seen.add("replicas" if any(REPLICAS[each.actor] > 1 for each in specs) else "no replicas")
    return seen


@aiodag.actor
class Relay:
    """It passes each request on to the graph that it holds."""

    def __init__(self, graph):
        self.graph = graph

    async def once(self, **inputs):
        return await self.graph.execute(**inputs)

    async def items(self, **inputs):
        async for item in self.graph.stream(**inputs):
            yield item

    def check_health(self):
        assert self.graph.is_open


def inside_an_actor(graph):
    relay = Relay.options(health_interval=0.01).bind(graph)
    with aiodag.InputNode() as inp:
        plan = aiodag.plan(graph)
        inputs = {e.name: aiodag.whole(aiodag.streamed(inp[e.name])) if e.is_live else inp[e.name] for e in plan.inputs}
        return (relay.items if plan.streams else relay.once).bind(**inputs)


async def change_meanwhile(dag, rebuild, rng, deaths):
    """The requests must not notice. The new graph is the same, and has the same actors."""
    if (draw := rng.random()) < 0.3:
        try:
            await dag.update(rebuild(), overlap=draw < 0.2)
        except aiodag.ActorDiedError:
            assert any(each.exists() for each in deaths)
            return set()
        return {"an update" if draw < 0.2 else "an update without overlap"}
    if draw < 0.42 and dag.plan.all_actors and (actor := rng.choice(list(dag.plan.all_actors)))._options.replicas > 1:
        await dag.scale(actor, rng.choice([0, 1, 4]))
        await dag.scale(actor, actor._options.replicas)
        return {"a change of scale"}
    return set()


@pytest.mark.every_launcher
@pytest.mark.timeout(600 + SEEDS)
async def test_random_graphs_agree_with_sequential_evaluation(compiled, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "REUSED_ABOVE", 0)  # Inline actors set it here, and it has to be put back.
    can_die = launcher != "inline"
    actors = [Random.options(replicas=count).bind(may_fork=launcher == "local") for count in REPLICAS]
    with aiodag.InputNode():
        keeper = aiodag.MultiOutputNode([actor.remembered.bind() for actor in actors])

    async def have_forgotten():
        return not any([any(await kept_open.call(actor.remembered)) for actor in actors])

    # Scheduling is the same on every launcher, so the others run fewer. Each death costs Ray a second or two.
    least = SEEDS if launcher == "local" else SEEDS // 4
    seen, wanted = set(), {"local": FEATURES, "ray": {"a retry"}, "inline": {"ordered"}}[launcher]
    async with compiled(keeper) as kept_open:
        for seed in range(3 * least):
            if seed >= least and seen >= wanted:
                break
            rng = random.Random(seed)
            specs, outputs = draw(rng)
            options = draw_options(rng, specs)
            # As many deaths as retries, so that no request can run out of them.
            deaths = [tmp_path / f"death {n} of seed {seed}" for n in range(options["retries"] * can_die)]
            # `whole` drops skipped items, which pairing needs.
            is_held = seed % 10 == 7 and not deaths and not any(e.method == "live" and e.call.skips for e in specs)

            def rebuild():
                return (inside_an_actor if is_held else lambda graph: graph)(build(specs, outputs, actors))  # noqa: B023

            try:
                dag = compiled(rebuild(), **options)
            except aiodag.GraphError as error:
                assert any(words in str(error) for words in ("would hang", "cannot pair"))
                continue
            try:
                async with dag, asyncio.timeout(30):
                    changing = change_meanwhile(dag, rebuild, random.Random(-seed), deaths)
                    seen |= await check_graph(dag, specs, outputs, rng, deaths, changing)
                    if seed % 20 == 19:
                        await until(have_forgotten)
                    for actor in dag.plan.all_actors.keys() & actors:
                        seen = seen.union(*await dag.call(actor.seen))
            except BaseException as error:
                error.add_note(f"seed {seed}, {options}\n{dag.plan}\n{[each.call for each in specs]}")
                raise
            seen |= {"a graph inside an actor"} if is_held else set()
            seen |= {"ordered"} if options["ordered"] else set()
    assert seen >= wanted
