"""Random plans from the real compiler, and their plain evaluation."""

import functools
import random

import aiodag
from aiodag.compiler.planner import make_plan
from aiodag.compiler.program import INPUT, fill

SKIPPED = aiodag.SKIP


@aiodag.actor
class Stage:
    """The simulation never calls these methods. They only give the calls their kinds."""

    def plain(self, *values): ...

    async def coroutine(self, *values): ...

    def generator(self, *values):
        yield

    @aiodag.batch
    def batch(self, *values): ...


@functools.cache
def draw_plan(seed):
    rng = random.Random(seed)
    while True:
        actors = [Stage.options(replicas=rng.choice([1, 1, 2, 3])).bind() for _ in range(rng.randint(1, 4))]
        ordered, has_state = rng.random() < 0.15, rng.random() < 0.3
        methods = rng.choice([["plain"], ["plain", "coroutine", "generator", *["batch"] * (not ordered)]])
        with aiodag.InputNode() as inp:
            nodes = [inp]
            for _ in range(rng.randint(1, 6)):
                arguments = rng.sample(nodes, rng.randint(0, min(2, len(nodes))))
                arguments += [aiodag.State()] * (has_state and rng.random() < 0.5)
                nodes.append(getattr(rng.choice(actors), rng.choice(methods)).bind(*arguments))
            nodes.append(rng.choice(actors).plain.bind(nodes[-1], inp))
        try:
            return make_plan(nodes[-1], ordered=ordered)
        except aiodag.GraphError:
            continue  # Its streams could hang, or cannot be paired.


def apply(call, values):
    """Gives the call's result or, for a generator, its items. Any wrong or misplaced argument changes them."""
    arguments = [values[slot] for slot in call.args if slot not in call.states]
    if SKIPPED in arguments:
        return [] if call.kind.yields else SKIPPED
    number = hash((call.number, *arguments))
    if call.kind.yields:
        return [hash((number, index)) for index in range(number % 4)]
    return SKIPPED if number % 11 == 0 else number


def apply_to_items(call, values, edges, items):
    """`items` holds the next item of each stream that the call reads."""
    for number, item in zip(call.maps, items, strict=True):
        values.update(dict.fromkeys(edges[number].slots, item))
    return apply(call, values) if call.kind.yields else [apply(call, values)]


def input_parts(edge, argument, sequence):
    return [(argument, sequence)[path[0]] for path in edge.paths]


def evaluate(plan, argument):
    """Runs the calls one by one. A stream's result is the list of its items."""
    values, results = {}, {}

    def store(source, result):
        for edge in (each for each in plan.edges if each.source == source and not each.stream):
            edge.store(input_parts(edge, result, None) if source == INPUT else [result] * len(edge.slots), values)

    store(INPUT, argument)
    for call in plan.calls:
        if call.maps:
            rows = zip(*(results[plan.edges[edge].source] for edge in call.maps), strict=True)
            results[call.number] = [each for row in rows for each in apply_to_items(call, values, plan.edges, row)]
        else:
            results[call.number] = apply(call, values)
        store(call.number, results[call.number])
    return results[plan.calls[-1].number] if plan.streams else fill(plan.output.template, values)
