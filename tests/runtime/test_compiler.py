"""What is refused at bind or compile, and how a plan is drawn. Nothing here starts an actor."""

import pytest

import aiodag
from tests.kit import Kit


def own_end(a, b, inp):
    numbers = a.count.bind(inp)
    return b.add.bind(numbers, b.total.bind(aiodag.whole(numbers)))


def own_end_through_after(a, b, inp):
    numbers = a.count.bind(inp)
    return b.add.bind(numbers).after(numbers)


def own_end_through_bind_order(a, b, inp):
    numbers = a.count.bind(inp)
    b.echo.bind(a.total.bind(aiodag.whole(numbers)))
    return b.add.bind(numbers)


def two_positions(a, b, inp):
    return a.add.bind(inp, inp[1])


def later_first(a, b, inp):
    earlier = a.echo.bind(inp)
    return earlier.after(b.echo.bind(inp))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (own_end, r"would hang.*Kit_2\.add waits for Kit_2\.total to end"),
        (own_end_through_after, r"would hang.*Kit_2\.add waits for Kit\.count to end"),
        (own_end_through_bind_order, r"would hang.*Kit_2\.add waits its turn behind Kit_2\.echo"),
        (lambda a, b, inp: b.add.bind(a.count.bind(inp), a.count.bind(inp)), "cannot pair"),
        (lambda a, b, inp: b.echo.bind(aiodag.whole(a.count.bind(inp))), "must be `async def`"),
        (lambda a, b, inp: b.total.bind(aiodag.whole(a.echo.bind(inp))), "gives one value"),
        (lambda a, b, inp: aiodag.MultiOutputNode([a.count.bind(inp)]), r"only as aiodag\.whole"),
        (lambda a, b, inp: a.add.bind(), "missing a required argument: 'value'"),
        (lambda a, b, inp: a.add.bind(inp, other=1), "unexpected keyword argument 'other'"),
        (lambda a, b, inp: a.absent.bind(inp), "Kit has no method 'absent'"),
        (lambda a, b, inp: [a.echo.bind(inp)], "expected a graph or a flow, not list"),
        (lambda a, b, inp: tuple(a.echo.bind(inp)), "cannot be unpacked"),
        (lambda a, b, inp: Kit.options(gpus=1), "'gpus' is not an actor option"),
        (lambda a, b, inp: Kit.options(name="Kit").bind().echo.bind(Kit.options(name="Kit").bind().pid.bind()), "two"),
        (two_positions, r"write inp\[0\]"),
        (later_first, "bound earlier"),
    ],
)
def test_a_graph_that_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(aiodag.GraphError, match=message), aiodag.InputNode() as inp:
        aiodag.compile(build(Kit.bind(), Kit.bind(), inp))


def test_calls_belong_to_one_block():
    kit = Kit.bind()
    with pytest.raises(aiodag.GraphError, match="outside a graph"):
        kit.echo.bind(1)
    with aiodag.InputNode() as inp:
        node = kit.echo.bind(inp)
    with pytest.raises(aiodag.GraphError, match="another `with` block"), aiodag.InputNode():
        kit.echo.bind(node)


@pytest.mark.parametrize("options", [{"launcher": "slurm"}, {"max_inflight": 0}, {"max_queued": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(aiodag.GraphError, match=next(iter(options))):
        aiodag.compile(aiodag.InputNode(), **options)


def test_a_keyword_is_optional_only_if_its_parameters_agree():
    kit = Kit.bind()
    with aiodag.InputNode() as inp:
        graph = kit.add.bind(kit.add.bind(inp.both, inp.both), kit.add.bind(0, inp.twice))
        kit.add.bind(0, inp.twice)
    assert str(aiodag.plan(graph).inputs) == "both, twice=1"


def test_an_actor_class_still_makes_ordinary_objects():
    assert Kit().add(1) == 2


def test_a_plan_is_drawn():
    a, b = Kit.options(name='a"<b>').bind(), Kit.bind()
    with aiodag.InputNode() as inp:
        graph = b.add.bind(a.count.bind(inp.stop)["k"], amount=2)
    plan = aiodag.plan(graph)
    assert str(plan).splitlines()[:4] == [
        "graph(stop) -> stream",
        '  %1 = a"<b>.count(inp.stop)  [generator]',
        "  %2 = Kit.add(%1['k'], amount=2)  [def, per item]",
        "  return %2",
    ]
    assert {'n1["a#34;#60;b#62;.count"]', "n0 --> n1", "n1 ==> n2"} <= set(map(str.strip, plan.mermaid().split("\n")))
