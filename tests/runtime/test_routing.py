"""SKIP and either."""

import asyncio

import pytest

import aiodag
from aiodag import SKIP, either, whole


def route(number):
    return {"even": SKIP, "odd": number} if number % 2 else {"even": number, "odd": SKIP}


async def test_only_the_chosen_branch_runs(kits, compiled, journal):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        routed = a.apply.bind(route, inp)
        even = b.add.bind(b.note.bind(journal, routed["even"]), 100)
        odd = c.gather.bind([routed["odd"]])[0][0][0]
        waited = c.echo.bind("ran").after(even)
    graph = aiodag.MultiOutputNode([either(even, odd), even, odd, either(odd, "none"), either(even, inp), waited])
    async with compiled(graph) as dag:
        assert await dag.execute(2) == [102, 102, None, "none", 102, "ran"]
        assert await dag.execute(3) == [3, None, 3, 3, 3, "ran"]
    assert journal.entries == ["2"]


async def test_either_takes_the_first_and_is_skipped_if_all_are(kits, compiled):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        graph = c.add.bind(either(b.echo.bind(inp[0]), a.echo.bind(inp[1]))[0])
    async with compiled(graph) as dag:
        cases = [([1], [5]), (SKIP, [5]), ([SKIP], [5]), (SKIP, SKIP)]
        assert await asyncio.gather(*(dag.execute(*each) for each in cases)) == [2, 6, None, None]
        assert [each async for each in dag.stream(SKIP, SKIP)] == [None]


async def test_in_a_stream_both_work_for_each_item(kits, compiled):
    a, b, c = kits

    def graph(output):
        with aiodag.InputNode() as inp:
            routed = a.apply.bind(route, a.count.bind(inp))
            return output(b.add.bind(routed["even"], 1000), routed["odd"])

    evens = list(range(1000, 1100, 2))
    for output, expected in [
        (lambda even, odd: either(even, c.add.bind(odd, -1000)), [n + (-1000 if n % 2 else 1000) for n in range(100)]),
        (lambda even, odd: even, evens),
        (lambda even, odd: c.generate.bind(lambda item: [item, item], even), sorted(evens * 2)),
        (lambda even, odd: whole(even), evens),
        (lambda even, odd: c.total.bind(whole(even)), sum(evens)),
    ]:
        async with compiled(graph(output)) as dag:
            assert await dag.execute(100) == expected
            assert [each async for each in dag.stream(100)] == (expected if dag.plan.streams else [expected])


async def test_a_skipped_generator_has_no_items_and_skips_what_takes_it_whole(kits, compiled):
    a, b, c = kits
    with aiodag.InputNode() as inp:
        items = b.echo.bind(b.count.bind(a.echo.bind(inp)))
        graph = aiodag.MultiOutputNode([whole(items), c.total.bind(whole(items))])
    async with compiled(graph) as dag:
        assert await asyncio.gather(*map(dag.execute, [SKIP, 0, 3])) == [[[], None], [[], 0], [[0, 1, 2], 3]]


async def test_a_skipped_reader_lets_go_of_its_stream(kits, compiled, journal):
    a, b, _ = kits
    with aiodag.InputNode() as inp:
        graph = b.apply_async.bind(b.echo.bind(inp), whole(a.endless.bind(journal)))
    async with compiled(graph) as dag:
        assert await dag.execute(SKIP) is None


def test_either_needs_a_result_and_takes_no_containers_of_nodes(kits):
    with aiodag.InputNode() as inp:
        with pytest.raises(aiodag.GraphError, match="at least one result"):
            either(inp, 1)
        with pytest.raises(aiodag.GraphError, match="not a list"):
            either([kits[0].echo.bind(inp)])
