"""Connects to a Ray cluster, and reads what its nodes have to offer."""

from __future__ import annotations

import asyncio
import signal
import socket
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiodag.concurrency import start_abandonable
from aiodag.errors import GraphError
from aiodag.launchers.ray.placement import Node

_ANSWER_SECONDS = 0.5


async def connect() -> str:
    """Gives this process's node."""
    try:
        return await asyncio.to_thread(_connect)
    finally:
        # Ray sets a handler behind Python's back, which would end the process in the middle of a drain.
        if (
            callable(handler := signal.getsignal(signal.SIGTERM))
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(signal.SIGTERM, handler)


def _connect() -> str:
    import ray

    if not ray.is_initialized():
        try:
            ray.init(address="auto", ignore_reinit_error=True)
        except ConnectionError as error:
            raise GraphError(
                "cannot connect to a Ray cluster, and aiodag never starts one: run `ray start --head`, call "
                f'ray.init() first, or use launcher="local". Ray says: {error}'
            ) from error
    if ray.util.client.ray.is_connected():
        raise GraphError(
            "the driver links to its actors directly, so it must run on a node of the cluster, not on ray://"
        )
    return str(ray.get_runtime_context().get_node_id())


async def read_nodes(here: str, shunned: Collection[str]) -> list[Node]:
    """If the cluster has ended, Ray blocks for a minute. So it is asked on a thread that no exit waits for."""
    return await asyncio.wrap_future(start_abandonable(lambda: _read_nodes(here, shunned), "aiodag-nodes"))


def _read_nodes(here: str, shunned: Collection[str]) -> list[Node]:
    """Ray takes many seconds to give a node up, so each is asked whether it is there."""
    import ray
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node()
    alive = [node for node in ray.nodes() if node["Alive"]]
    with ThreadPoolExecutor(64) as threads:
        answers = list(threads.map(_answers, alive))
    return [
        Node(
            id=(name := node["NodeID"]),
            total=node["Resources"],
            free=free.get(name, node["Resources"]),
            is_here=name == here,
            is_shunned=name in shunned or not answered,
        )
        for node, answered in zip(alive, answers, strict=True)
    ]


def _answers(node: dict[str, Any]) -> bool:
    try:
        with socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), _ANSWER_SECONDS):
            return True
    except OSError:
        return False
