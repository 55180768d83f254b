"""Draws a graph, binds it, and works out its answer in plain Python."""

import asyncio
import copy
import random
from dataclasses import dataclass, replace

import aiodag
from aiodag import SKIP
from tests.runtime.random_methods import LARGE, Call, Fate, cargo_of, items, mix

REPLICAS = (1, 1, 2, 3)
"""Of each of the actors that all graphs share."""
INPUT = CALLER = -1
ALL = 10**6
FALLBACK = 7
"""The constant that some choices end with."""
METHODS = ["plain", "plain", "coroutine", "generator", "async_generator", "fold", "batch", "async_batch", "either"]


@dataclass
class Spec:
    call: Call
    method: str
    actor: int
    reads: list[int]
    pick: str | None
    maps: bool
    after: list[int]
    has_fallback: bool
    is_spread: bool = False

    @property
    def is_stream(self):
        return self.maps or "generator" in self.method or self.method == "live"

    @property
    def reads_in_turn(self):
        """Whether the bind order says when it reads its values. A choice hands them on, to be read at any time."""
        return not self.maps and self.method not in ("fold", "either")


def draw(rng):
    """The calls of a graph, and the numbers of its outputs."""
    actors = rng.choice([(0, 1), (0, 1, 2), (0, 2, 3)])
    specs = []
    for _ in range(rng.randint(1, 9)):
        specs.append(_draw_call(rng, specs, actors))
    _move_some_to_the_caller(random.Random(repr(specs)), specs)
    for spec in specs:
        if rng.random() < 0.6:
            positions = [at for at, source in enumerate(spec.reads) if _may_change(spec, source, specs)]
            spec.call = replace(spec.call, changes=tuple(positions))
    return specs, sorted({len(specs) - 1, *rng.choices(range(len(specs)), k=rng.choice([0, 0, 1, 3]))})


def _draw_call(rng, earlier, actors):
    number, method = len(earlier), rng.choice(METHODS)
    streams = [index for index, each in enumerate(earlier) if each.is_stream]
    if (method == "fold" and not streams) or (method == "either" and not earlier):
        method = "plain"
    if method == "fold":
        reads = [rng.choice(streams)]
    else:
        sources = range(0 if method == "either" else INPUT, number)
        reads = rng.sample(sources, rng.randint(1, min(len(sources), 2)))
    maps = method != "fold" and any(source in streams for source in reads)
    most = rng.choice([0, 3, ALL]) if method == "fold" else 3 if maps else 80
    # A choice may give a bare number, which has no parts.
    has_parts = all(source == INPUT or earlier[source].method != "either" for source in reads)
    return Spec(
        call=Call(number, most, skips=rng.random() < 0.25),
        method=method,
        actor=earlier[max(reads)].actor if method == "either" else rng.choice(actors),
        reads=reads,
        pick=rng.choice([None, None, None, None, "n", "odd"]) if has_parts else None,
        maps=maps,
        after=[rng.randrange(number)] if number and rng.random() < 0.15 else [],
        has_fallback=rng.random() < 0.5,
    )


def _move_some_to_the_caller(rng, specs):
    """Makes live inputs of some generators, and spreads some calls. `plain` takes a State, so it cannot be spread."""
    for number, spec in enumerate(specs):
        hosts_a_choice = any(each.method == "either" and number in each.reads for each in specs)
        if "generator" in spec.method and spec.reads == [INPUT] and not hosts_a_choice and rng.random() < 0.5:
            spec.method, spec.actor, spec.pick, spec.after = "live", CALLER, None, []
        spec.is_spread = spec.maps and spec.method not in ("plain", "either") and rng.random() < 0.55


def _may_change(spec, source, specs):
    """Only where the contract says which calls see the change. Those on other actors never do."""
    if spec.is_spread or spec.pick or spec.method not in ("plain", "coroutine", "batch", "async_batch"):
        return False
    if source != INPUT and specs[source].method == "either":
        return False
    others = [each for each in specs if each is not spec and each.actor == spec.actor and source in each.reads]
    if spec.maps:
        return source != INPUT and specs[source].is_stream and not others
    return all(each.reads_in_turn for each in others)


def build(specs, outputs, actors):
    with aiodag.InputNode() as inp:
        nodes = {INPUT: inp.x}
        for number, spec in enumerate(specs):
            if spec.method == "live":
                nodes[number] = aiodag.streamed(inp[f"live{number}"])
                continue
            values = [nodes[source][spec.pick] if spec.pick else nodes[source] for source in spec.reads]
            if spec.method == "either":
                node = aiodag.either(*values, *[FALLBACK] * spec.has_fallback)
            else:
                values = {"plain": [aiodag.State(), *values]}.get(spec.method, values)
                values = [aiodag.whole(values[0])] if spec.method == "fold" else values
                node = getattr(actors[spec.actor], spec.method).bind(spec.call, inp.fate, *values)
            nodes[number] = (node.spread() if spec.is_spread else node).after(*(nodes[index] for index in spec.after))
    if len(outputs) == 1:
        return nodes[outputs[0]]
    return aiodag.MultiOutputNode([aiodag.whole(nodes[n]) if specs[n].is_stream else nodes[n] for n in outputs])


def live_inputs(specs, x, fate):
    """Gives generators that do in the caller what a generator method would. A death is left to the actors."""
    x, fate = copy.deepcopy(x), Fate(fate.failing)

    async def later(iterable):
        for item in iterable:
            await asyncio.sleep(0)
            yield item

    live = {spec.call.number: items(spec.call, fate, [x]) for spec in specs if spec.method == "live"}
    return {f"live{number}": later(each) if x["n"] % 4 == 1 else each for number, each in live.items()}


class Evaluation:
    """One request, a call at a time. A stream is a list, or SKIP if its generator was skipped."""

    def __init__(self, specs, outputs, x, fate):
        self.seen = set()
        """The features that the request met."""
        self._specs, self._fate = specs, fate
        self._results = {INPUT: x}
        self._copies = {}
        """Each actor's own copy of a result, which all its calls share."""
        self._changers = {}
        for number, spec in enumerate(specs):
            self._results[number] = self._run(spec, [self._read(spec, source) for source in spec.reads])
            self.seen.add(spec.method + " of items" * spec.maps)
            self.seen |= {f"{spec.method} that is spread"} if spec.is_spread else set()
        delivered = [self._deliver(number) for number in outputs]
        last = self._results[outputs[-1]]
        self.starts_with_skip = type(last) is list and any(item is SKIP for item in last[:1])
        self.answer = delivered[0] if len(outputs) == 1 else delivered

    def _read(self, spec, source):
        value = self._results[source]
        if spec.is_spread:
            value = copy.deepcopy(value)
        if spec.pick:
            return [each[spec.pick] for each in value] if type(value) is list else value[spec.pick]
        if source != INPUT and self._specs[source].actor != spec.actor:
            for each in value if type(value) is list else [value]:
                if type(each) is dict:
                    self.seen |= {f"large {part}" for part in ("array", "bytes") if len(each[part]) == LARGE}
        readers = {each.actor for each in self._specs if source in each.reads and not each.pick}
        if source != INPUT and len(readers - {self._specs[source].actor}) > 1 and cargo_of([value]) is not None:
            self.seen.add("a buffer with two readers")
        for actor in self._changers.get(source, ()):
            self.seen.add(f"a value changed on {'the same' if actor == spec.actor else 'another'} actor")
        if value is not SKIP and spec.reads.index(source) in spec.call.changes:
            self._changers.setdefault(source, set()).add(spec.actor)
        if spec.is_spread:
            return value
        if (source, spec.actor) not in self._copies:
            self._copies[source, spec.actor] = copy.deepcopy(value)
        return self._copies[source, spec.actor]

    def _run(self, spec, values):
        if spec.method == "fold":
            if values[0] is SKIP and spec.call.most:
                return SKIP
            return mix(spec.call, self._fate, _without_skips(values[0])[: spec.call.most])
        if not spec.maps:
            return self._call(spec, values)
        streams = [at for at, source in enumerate(spec.reads) if source != INPUT and self._specs[source].is_stream]
        if values[streams[0]] is SKIP:
            return SKIP
        made = []
        for index in range(len(values[streams[0]])):
            result = self._call(spec, [each[index] if at in streams else each for at, each in enumerate(values)])
            made += result if type(result) is list else [result]
        return made

    def _call(self, spec, values):
        if spec.method == "either":
            if values[0] is SKIP:
                self.seen.add("either" + " of items" * spec.maps + " that passes over a skip")
            return next((each for each in values if each is not SKIP), FALLBACK if spec.has_fallback else SKIP)
        if any(each is SKIP for each in values):
            self.seen.add("a skipped " + ("item" if spec.maps else "generator" if spec.is_stream else "call"))
            return SKIP
        if spec.maps and spec.call.changes:
            self.seen.add("a changed item")
        if "generator" in spec.method or spec.method == "live":
            return list(items(spec.call, self._fate, values))
        return mix(spec.call, self._fate, values)

    def _deliver(self, number):
        value = self._results[number]
        if self._specs[number].is_stream:
            return _without_skips(value)
        return None if value is SKIP else value


def _without_skips(stream):
    return [] if stream is SKIP else [item for item in stream if item is not SKIP]
