"""Random graphs, placements, errors and cancellations give what evaluating the calls one by one gives."""

import asyncio
import gc
import os
import random
import zlib
from dataclasses import dataclass, field

import pytest

import aiodag
from aiodag.worker.graphs import InstalledGraph
from tests.support import idle, until

SEEDS = int(os.environ.get("AIODAG_TEST_SEEDS", 60))


class Planned(Exception):
    pass


def mix(call, failing, *values):
    """Any wrong, missing or misplaced argument changes the result. Some results are large."""
    if call == failing:
        raise Planned(call)
    digest = zlib.crc32(repr([call, *(each if type(each) is int else each["n"] for each in values)]).encode())
    return {"n": digest, "pad": bytes(70_000 if digest % 16 == 0 else 0)}


def items(call, failing, most, *values):
    seed = mix(call, None, *values)["n"]
    for index in range(seed % most):
        yield mix(call, failing if index == 1 else None, seed, index)


@aiodag.actor
class Random:
    def plain(self, call, failing, state, *values):
        state[call] = True
        return mix(call, failing, *values)

    async def coroutine(self, call, failing, *values):
        result = mix(call, failing, *values)
        await asyncio.sleep(0.001 if result["n"] % 32 == 0 else 0)
        return result

    def generator(self, call, failing, most, *values):
        yield from items(call, failing, most, *values)

    async def async_generator(self, call, failing, most, *values):
        for item in items(call, failing, most, *values):
            await asyncio.sleep(0)
            yield item

    async def fold(self, call, failing, stream, most):
        taken = []
        while len(taken) < most and (item := await anext(stream, None)) is not None:
            taken.append(item)
        return mix(call, failing, *taken)

    def remembered(self):
        graphs = [each for each in gc.get_objects() if type(each) is InstalledGraph]
        return sum(len(graph.runs) + len(graph.states._by_owner) for graph in graphs) - 1


@dataclass
class Spec:
    method: str
    actor: int
    reads: list[int]
    picks: bool
    most: int
    is_stream: bool
    after: list[int] = field(default_factory=list)


def draw(rng):
    specs = []
    for number in range(rng.randint(1, 9)):
        method = rng.choice(["plain", "plain", "coroutine", "generator", "async_generator", "fold"])
        streams = [index for index, each in enumerate(specs) if each.is_stream]
        reads = rng.sample(range(number), rng.randint(0, min(number, 2)))
        if method == "fold":
            method, reads = ("fold", [rng.choice(streams)]) if streams else ("plain", reads)
        maps = method != "fold" and any(index in streams for index in reads)
        most = rng.choice([0, 3, 10**6]) if method == "fold" else 3 if maps else 80
        spec = Spec(method, rng.randrange(3), reads, rng.random() < 0.3, most, maps or "generator" in method)
        if number and rng.random() < 0.15:
            spec.after = [rng.randrange(number)]
        specs.append(spec)
    return specs, rng.sample(range(len(specs)), rng.randint(1, min(len(specs), 3)))


def build(specs, outputs, actors):
    nodes = []
    with aiodag.InputNode() as inp:
        for number, spec in enumerate(specs):
            values = [nodes[index]["n"] if spec.picks else nodes[index] for index in spec.reads] or [inp.x]
            if spec.method == "fold":
                rest = [aiodag.whole(values[0]), spec.most]
            else:
                rest = {"plain": [aiodag.State()], "coroutine": []}.get(spec.method, [spec.most]) + values
            node = getattr(actors[spec.actor], spec.method).bind(number, inp.failing, *rest)
            nodes.append(node.after(*(nodes[index] for index in spec.after)))
    if len(outputs) == 1:
        return nodes[outputs[0]]
    return aiodag.MultiOutputNode([aiodag.whole(nodes[n]) if specs[n].is_stream else nodes[n] for n in outputs])


def evaluate(specs, outputs, x, failing):
    results = []
    for number, spec in enumerate(specs):
        values = [results[index] for index in spec.reads] or [x]
        if spec.method == "fold":
            results.append(mix(number, failing, *values[0][: spec.most]))
            continue
        lengths = [len(each) for each in values if type(each) is list]
        calls = [[each[at] if type(each) is list else each for each in values] for at in range(min(lengths or [1]))]
        if "generator" in spec.method:
            results.append([item for each in calls for item in items(number, failing, spec.most, *each)])
        else:
            made = [mix(number, failing, *each) for each in calls]
            results.append(made if spec.is_stream else made[0])
    return results[outputs[0]] if len(outputs) == 1 else [results[index] for index in outputs]


async def check_request(dag, specs, outputs, rng):
    x, failing = rng.randrange(1000), rng.randrange(len(specs)) if rng.random() < 0.25 else None
    delay, streamed = rng.random() * 0.01 if rng.random() < 0.3 else None, rng.random() < 0.5
    # A stream whose readers leave early may stop before the item that would have failed.
    may_stop_early = any(each.method == "fold" and each.most < 10**6 for each in specs)
    try:
        evaluate(specs, outputs, x, failing)
        fails = False
    except Planned:
        fails = True
    aiodag.request_id.set(f"request {x}" if x % 2 else None)  # Each runs in a task of its own.
    try:
        async with asyncio.timeout(delay):
            if streamed:
                result = [item async for item in dag.stream(x=x, failing=failing)]
                result = result if dag.plan.streams else result[0]
            else:
                result = await dag.execute(x=x, failing=failing)
    except TimeoutError:
        assert delay is not None
    except Planned as error:
        assert fails and error.args == (failing,)
    else:
        assert not fails or (may_stop_early and specs[failing].is_stream)
        assert result == evaluate(specs, outputs, x, None)


@pytest.mark.timeout(600 + SEEDS)
async def test_random_graphs_agree_with_sequential_evaluation(compiled):
    actors = [Random.bind() for _ in range(3)]
    with aiodag.InputNode():
        keeper = aiodag.MultiOutputNode([actor.remembered.bind() for actor in actors])
    ran = 0
    async with compiled(keeper) as keeping:
        for seed in range(SEEDS):
            rng = random.Random(seed)
            specs, outputs = draw(rng)
            options = {"ordered": rng.random() < 0.2, "max_inflight": rng.choice([1, 4, 256])}
            try:
                dag = compiled(build(specs, outputs, actors), **options)
            except aiodag.GraphError as error:
                assert any(words in str(error) for words in ("would hang", "cannot pair"))
                continue
            ran += 1
            try:
                async with dag, asyncio.timeout(30):
                    requests = [check_request(dag, specs, outputs, random.Random(rng.random())) for _ in range(16)]
                    await asyncio.gather(*requests)
                    await idle(dag)
                    for actor in dag.plan.actors if seed % 5 == 0 else ():

                        async def has_forgotten(actor=actor):
                            return await keeping.call(actor.remembered) == [0]

                        await until(has_forgotten)
            except BaseException as error:
                error.add_note(f"seed {seed}, {options}\n{dag.plan}")
                raise
    assert ran > SEEDS / 2
