"""What stands for a value must never pass for one: nodes, and pydantic's `Field` as a default."""

import itertools
import json

import pytest
from pydantic import Field

import aiodag
from tests.kit import Kit

USES = {
    "f-string": lambda node: f"Context: {node}",
    "width": lambda node: f"{node:>10}",
    "repr": lambda node: Kit.bind().echo.bind({"text": f"Context: {node!r}"}),
    "in a list": lambda node: Kit.bind().echo.bind(str([node])),
    "outputs": lambda node: Kit.bind().echo.bind(f"{aiodag.MultiOutputNode([node])}"),
    "format": "Context: {}".format,
    "percent": lambda node: "Context: %s" % node,  # noqa: UP031
    "json": lambda node: json.dumps(node, default=str),
    "plus": lambda node: node + "!",
    "reflected": lambda node: "Context: " + node,
    "times": lambda node: 2 * node,
    "negative": lambda node: -node,
    "equal": lambda node: node == "yes",
    "unequal": lambda node: node != 1,
    "among": lambda node: node in ("a", "b"),
    "less": lambda node: node < 1,
    "length": len,
    "number": float,
    "range": range,
    "method": lambda node: node.upper(),
}


@pytest.mark.parametrize("use", USES)
def test_a_node_cannot_be_used_as_its_value(use):
    with aiodag.InputNode() as inp:
        for node in (inp, inp.text, Kit.bind().echo.bind(inp.text)["part"]):
            with pytest.raises(aiodag.GraphError, match="no value until a request runs"):
                USES[use](node)


def test_nodes_can_be_kept_in_collections_and_printed_afterwards():
    with aiodag.InputNode() as inp:
        nodes = [Kit.bind().echo.bind(inp), Kit.bind().count.bind(inp)]
        assert [None, *nodes].index(nodes[1]) == 2
        assert {nodes[0]: "first"}[nodes[0]] == "first"
        with pytest.raises(aiodag.GraphError, match="turned into text"):
            str(aiodag.whole(nodes[1]))
    assert f"{nodes[0]}" == repr(nodes[0])
    assert nodes[0] != "text"


NUMBERS = itertools.count()


def next_number():
    return next(NUMBERS)


@aiodag.actor
class Fields:
    def plain(
        self, n: int = Field(3, le=5), unbound: str = Field("u"), fresh: int = Field(default_factory=next_number)
    ):
        return n, unbound, fresh

    @aiodag.batch
    def batched(self, n: list[int] = Field(3), unbound: list[str] = Field("u")):  # noqa: B008
        return list(zip(n, unbound, strict=True))

    def required(self, optional: int = 1, n: int = Field(le=5)):
        return n


async def test_a_field_gives_its_default_and_a_factory_runs_for_each_request():
    fields = Fields.bind()
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([fields.plain.bind(inp.n), fields.batched.bind(inp.n)])
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute() == [(3, "u", 0), (3, "u")]
        assert await dag.execute(n=4) == [(4, "u", 1), (4, "u")]
        assert await dag.call(fields.plain) == [(3, "u", 2)]


async def test_the_same_holds_in_a_flow():
    @aiodag.flow
    async def flow(n: int = Field(3), fresh: int = Field(default_factory=next_number)):
        return n, fresh

    async with aiodag.compile(flow, launcher="local") as dag:
        (n, first), (_, second) = await dag.execute(), await dag.execute()
    assert (n, second) == (3, first + 1)


def test_a_field_with_no_default_is_required():
    with aiodag.InputNode() as inp:
        graph = Fields.bind().required.bind(n=inp.n)
        with pytest.raises(aiodag.GraphError, match="missing a required argument: 'n'"):
            Fields.bind().required.bind()
    assert [each.required for each in aiodag.plan(graph).inputs] == [True]
