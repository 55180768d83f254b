import os

import numpy

import aiodag
from tests.hosts.test_two_nodes import chain, connections
from tests.kit import Kit


async def test_tcp_can_be_forced_on_one_node(ray_cluster, monkeypatch):
    monkeypatch.setenv("AIODAG_FORCE_TCP", "1")
    async with aiodag.compile(chain(Kit.bind(), Kit.bind())) as dag:
        assert (await dag.execute(numpy.arange(1 << 20)) == numpy.arange(1 << 20)).all()
        first, second = (actor.pid for actor in dag.stats().actors.values())
        assert connections(first, second) == 1
        assert connections(os.getpid(), first) >= 2
