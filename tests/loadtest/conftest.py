import pytest

from tests.loadtest.known import Command, KnownServer


@pytest.fixture
async def server():
    async with KnownServer().serving() as running:
        yield running


@pytest.fixture
def loadtest(tmp_path):
    return Command(tmp_path)
