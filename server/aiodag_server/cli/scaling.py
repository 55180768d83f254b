"""`aiodag scale` asks a server to change an actor's replicas."""

import asyncio
from urllib.parse import quote

import aiohttp

from aiodag_server.cli.calling import server_and_graph
from aiodag_server.errors import UsageError


def run_scale(url: str, name: str, actor: str, replicas: int, admin_key: str | None) -> str:
    if not admin_key:
        raise UsageError("the admin key is missing: set --admin-key or AIODAG_ADMIN_KEY")
    return asyncio.run(_scale(*server_and_graph(url, name), actor, replicas, admin_key))


async def _scale(url: str, name: str, actor: str, replicas: int, admin_key: str) -> str:
    try:
        async with aiohttp.request(
            "PUT",
            f"{url}/graphs/{quote(name, safe='')}/actors/{quote(actor, safe='')}",
            json={"replicas": replicas},
            headers={"authorization": f"Bearer {admin_key.strip()}"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),  # A model may take long to load.
        ) as response:
            answer = await response.json()
    except (aiohttp.ClientError, ValueError) as error:
        raise UsageError(f"no aiodag server answers at {url}: {error}") from None
    detail = answer.get("detail", f"{url} answered with status {response.status}")
    if response.status == 405 or detail == "Not Found" or answer.get("code") == "invalid_api_key":
        raise UsageError(f"the server at {url} was started without --admin-key, so it cannot be scaled")
    if response.status != 200:
        raise UsageError("the admin key is wrong" if response.status == 401 else detail)
    return f"{name}: {actor} has {answer['ready']} of {answer['replicas']} replicas ready"
