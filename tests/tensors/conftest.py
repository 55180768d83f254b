import pytest
import torch

import aiodag
from tests.kit import Kit


@pytest.fixture(scope="session")
async def team(launcher):
    """Four actors that have couriers and links to each other, kept running from test to test."""
    actors = [Kit.options(name=f"w{rank}").bind() for rank in range(4)]
    with aiodag.InputNode() as inp:
        sums = aiodag.collective.allreduce.bind([each.echo.bind(inp) for each in actors])
        graph = aiodag.MultiOutputNode([each.gather.bind(*sums) for each in actors])
    async with aiodag.compile(graph, launcher=launcher) as dag:
        await dag.execute(torch.ones(1))
        yield actors
