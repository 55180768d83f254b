"""The choice of nodes, with no cluster."""

import asyncio
import threading

import pytest

from aiodag.controller.replica_sets import specs_for
from aiodag.launchers.ray import cluster as ray_nodes
from aiodag.launchers.ray.placement import Node, choose_nodes, shortage
from tests.kit import Kit


def demands(*gpus, replicas=1):
    actors = [(Kit.options(replicas=replicas).bind(), amount) for amount in gpus]
    return {
        spec: {"GPU": amount} if amount else {}
        for index, (actor, amount) in enumerate(actors)
        for replica in range(replicas)
        for spec in specs_for(actor, f"s{index}", None, replica)
    }


def nodes(**gpus):
    resources = {name: {"GPU": count, "CPU": count} for name, count in gpus.items()}
    return [
        Node(name, each, each, is_here=name == "here", is_shunned=name == "lost") for name, each in resources.items()
    ]


def placed(wanted, cluster):
    chosen = choose_nodes(wanted, cluster, {})
    return [chosen.get(spec) for spec in wanted]


def test_stages_go_where_most_of_them_fit_together():
    assert placed(demands(0, 1, 1), nodes(here=1, big=2)) == ["big"] * 3
    assert placed(demands(1, 1), nodes(big=4, here=2)) == ["here"] * 2


def test_each_replica_gets_a_node_of_its_own_with_its_neighbours():
    assert placed(demands(1, 1, replicas=2), nodes(here=4, other=4)) == ["here", "other"] * 2


def test_packing_gives_way_to_fitting():
    assert placed(demands(0.5, 2), nodes(here=2, small=1)) == ["small", "here"]


def test_a_lost_node_or_one_that_offers_nothing_is_the_last_choice():
    assert placed(demands(0), nodes(here=0, lost=4, other=1)) == ["other"]
    assert placed(demands(2), nodes(here=0, lost=4, other=1)) == ["lost"]


def test_a_shortage_is_named():
    assert shortage(demands(1, 4), nodes(a=2, b=2)) == "s1 asks for 4 GPU, but 2 Ray nodes have 2 GPU"
    assert shortage(demands(2, 2), nodes(a=3)) == "the actors (s0, s1) ask for 4 GPU in all, but 1 Ray node has 3 GPU"


def test_what_fits_in_only_one_way_is_found():
    for wants, offers in [
        ([{"GPU": 1, "CPU": 2}, {"CPU": 8}], [{"GPU": 1, "CPU": 8}, {"GPU": 1, "CPU": 4}]),
        ([{"CPU": 2}, {"CPU": 1, "TPU": 1}], [{"CPU": 2, "TPU": 1}, {"CPU": 2}]),
        ([{"CPU": 2}] * 3 + [{"CPU": 3}] * 2 + [{}], [{"CPU": 6}] * 2),
    ]:
        wanted = dict(zip(demands(*[0] * len(wants)), wants, strict=True))
        chosen = placed(wanted, [Node(str(at), each, each, is_here=not at) for at, each in enumerate(offers)])
        assert None not in chosen
        for at, offer in enumerate(offers):
            here = [want for want, node in zip(wants, chosen, strict=True) if node == str(at)]
            assert all(sum(want.get(key, 0) for want in here) <= offer.get(key, 0) for key in ("CPU", "GPU", "TPU"))


async def test_the_end_of_a_loop_does_not_wait_for_a_cluster_that_has_stopped_answering(monkeypatch):
    answer, timed_out = threading.Event(), []
    monkeypatch.setattr(ray_nodes, "_read_nodes", lambda *_: timed_out.append(not answer.wait(10)))
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(asyncio.run, asyncio.wait_for(ray_nodes.read_nodes("here", ()), 0.01))
    answer.set()
    assert not any(timed_out)
