import os
from unittest import mock

import pytest
import torch

import aiodag
from tests.kit import Kit


@pytest.fixture(autouse=True)
def torch_is_loaded_once(preload):
    preload("torch")


@pytest.fixture(scope="session")
async def team(launcher):
    """Four actors that have couriers and links to each other, kept running from test to test."""
    actors = [Kit.options(name=f"w{rank}").bind() for rank in range(4)]
    with aiodag.InputNode() as inp:
        sums = aiodag.collective.allreduce.bind([each.echo.bind(inp) for each in actors])
        graph = aiodag.MultiOutputNode([each.gather.bind(*sums) for each in actors])
    with mock.patch.dict(os.environ, TESTS_PRELOAD="torch"):
        dag = await aiodag.compile(graph, launcher=launcher)
    async with dag:
        await dag.execute(torch.ones(1))
        yield actors
