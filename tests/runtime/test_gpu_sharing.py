"""Which GPUs local actors get. It is a pure function of their demands and their transports."""

import itertools
import os
import random
from collections import Counter

import pytest

import aiodag
from aiodag.compiler.placement import Affinity, Tie, gpu_ties
from aiodag.launchers import gpus
from tests.kit import Kit

TOGETHER, APART, BETTER_APART = Affinity


def placed(count, wanted, ties=(), taken=None):
    """The GPUs of each, as a string of digits."""
    ties = [Tie(affinity, *pair) for affinity, pair in ties]
    given = gpus.share_out(list("01234567"[:count]), taken or {}, wanted, {key: key for key in wanted}, ties)
    return ["".join(given[key]) for key in wanted]


def each(keys, share):
    return dict.fromkeys(keys, share)


def all_apart(keys, affinity=APART):
    return [(affinity, pair) for pair in itertools.combinations(keys, 2)]


@pytest.mark.parametrize(
    ("count", "wanted", "ties", "expected"),
    [
        (1, each("abc", 1 / 3), [], "0 0 0"),
        (1, each("ab", 0.5), [(APART, "ab")], "0 0"),
        (2, each("ab", 0.5), [], "0 0"),
        (2, each("ab", 0.5), [(APART, "ab")], "0 1"),
        (2, each("abcd", 0.5), [(TOGETHER, "ac"), (TOGETHER, "bd")], "0 1 0 1"),
        (2, each("abc", 0.25), [(APART, "ab"), (APART, "bc")], "0 1 0"),
        (2, each("abc", 0.25), [(APART, "ac"), *all_apart("abc", BETTER_APART)], "0 0 1"),
        (2, each("abcd", 0.25), [(APART, "ac"), (APART, "bd"), (APART, "cd")], "0 1 1 0"),
        (2, dict(zip("abcdef", [0.4, 0.4, 0.3, 0.3, 0.3, 0.3], strict=True)), [], "0 1 0 0 1 1"),
        (4, {"x": 1 / 3, "y": 1 / 3, "big": 2, "z": 1 / 3}, [], "2 2 01 2"),
        (4, each("abcd", 0.25), all_apart("abcd", BETTER_APART), "0 1 2 3"),
        (4, each("ab", 1), [(TOGETHER, "ab")], "0 1"),
        (8, each("abcdefgh", 0.5), all_apart("abcd") + all_apart("efgh"), "0 1 2 3 0 1 2 3"),
        (8, {"a": 4, "b": 0.5, "c": 2, "d": 0.5}, [(APART, "bd")], "0123 6 45 7"),
    ],
)
def test_fractions_are_packed_unless_a_transport_needs_otherwise(count, wanted, ties, expected):
    assert placed(count, wanted, ties) == expected.split()


def test_actors_that_already_run_stay_and_count():
    taken = {"a": {"0": 0.5}, "b": {"1": 0.5}}
    assert placed(4, each("cd", 0.5), [(TOGETHER, "bd"), (APART, "ac")], taken) == ["2", "1"]
    with pytest.raises(aiodag.GraphError, match="c asks for num_gpus=1, but this machine has 2 GPUs, with 1 left"):
        placed(2, {"c": 1}, taken=taken)


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_demands_and_ties_that_can_all_be_met_are(count):
    for seed in range(100):
        chance = random.Random(seed)
        parts = [chance.choice([[1], [0.5, 0.5], [0.5, 0.25, 0.25], [0.75], [0.25] * 2, []]) for _ in range(count)]
        actors = [(gpu, share) for gpu, shares in enumerate(parts) for share in shares]
        chance.shuffle(actors)
        pairs = list(itertools.combinations(range(len(actors)), 2))
        pairs = chance.sample(pairs, min(len(pairs), 6))
        ties = [(TOGETHER if actors[a][0] == actors[b][0] else APART, (a, b)) for a, b in pairs]
        found = placed(count, {at: share for at, (_, share) in enumerate(actors)}, ties)
        assert all((found[a] == found[b]) == (affinity is TOGETHER) for affinity, (a, b) in ties), seed
        load = Counter()
        for gpu, (_, share) in zip(found, actors, strict=True):
            load[gpu] += share
        assert all(total <= 1 for total in load.values()), seed


def test_a_flows_hints_and_collectives_give_the_ties():
    a, b, c = (Kit.options(num_gpus=0.5).bind() for _ in range(3))
    with aiodag.InputNode() as inp:
        near = b.echo.bind(a.echo.bind(inp).with_type_hint(aiodag.TorchTensorType(transport="cuda_ipc")))
        far = c.echo.bind(near.with_type_hint(aiodag.TorchTensorType(transport="nccl")))
    with aiodag.InputNode() as inp:
        total = aiodag.collective.allreduce.bind([a.echo.bind(inp), c.echo.bind(inp)])[0]

    @aiodag.flow(far=far, total=total)
    async def both(far, total): ...

    found = {(tie.affinity, frozenset([tie.one, tie.other])) for tie in gpu_ties(aiodag.plan(both))}
    assert found == {(TOGETHER, frozenset([a, b])), (APART, frozenset([b, c])), (BETTER_APART, frozenset([a, c]))}


@pytest.mark.parametrize(
    ("listed", "names", "is_by_bus"),
    [
        (None, "0 1 2", True),
        ("GPU-cc-3, GPU-aa", "2 0", True),
        ("2,0", "2 0", False),
        ("1,-1,0", "1", False),
        ("", "", False),
        ("MIG-dd-4", "MIG-dd-4", False),
        ("GPU-ee-5", "GPU-ee-5", False),
    ],
)
def test_gpus_go_by_index_where_that_is_known(monkeypatch, tmp_path, listed, names, is_by_bus):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-aa-1\\nGPU-bb-2\\nGPU-cc-3\\n'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_installed_gpus", gpus._installed_gpus.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert gpus.visible_gpus() == (names.split(), {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if is_by_bus else {})


async def test_an_actor_that_asks_for_no_gpu_sees_none_once_another_has_asked(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    for shares, expected in [([0, 1, 1], ["", "3", "1"]), ([0], ["3,1"])]:
        with aiodag.InputNode():
            actors = [Kit.options(num_gpus=share).bind() for share in shares]
            graph = aiodag.MultiOutputNode([actor.apply.bind(os.getenv, "CUDA_VISIBLE_DEVICES") for actor in actors])
        async with aiodag.compile(graph, launcher="local") as dag:
            assert await dag.execute() == expected
