"""This code runs in a Ray actor before its worker does."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
from dataclasses import dataclass
from typing import Any

from aiodag.launchers.modules import Shipped, Source
from aiodag.launchers.ray.exit_watcher import watching_exit
from aiodag.transport.handshake import Endpoint, Listener
from aiodag.worker.host.main import run_worker

HANDSHAKE_SECONDS = 30


@dataclass(frozen=True)
class Location:
    node: str
    address: str
    endpoint: Endpoint


def listen(drivers_node: str | None) -> tuple[Listener, Location]:
    import ray

    node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
    listener = Listener(None if node == drivers_node else address)
    return listener, Location(node, address, listener.endpoint)


def accept_controller(listener: Listener) -> socket.socket:
    return asyncio.run(asyncio.wait_for(listener.accept(), HANDSHAKE_SECONDS))


class RayHost:
    def listen(self, drivers_node: str | None, modules: dict[str, Source]) -> Location:
        """The modules come with this short call, because Ray keeps a call's arguments in its store until it ends."""
        self._modules = modules
        self._listener, location = listen(drivers_node)
        return location

    def serve(self, import_paths: list[str], folder: str, **settings: Any) -> None:
        import ray

        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            with contextlib.suppress(OSError):  # Another host may not have it.
                os.chdir(folder)  # So that a relative path means what it does in the driver.
        sys.path += [path for path in import_paths if path not in sys.path]
        sys.meta_path.insert(0, Shipped(self._modules))
        with watching_exit(link := accept_controller(self._listener)):
            run_worker(link, **settings)
        # Ray is about to kill this process's children, and this one must first remove its shared memory.
        if tracking := sys.modules.get("multiprocessing.resource_tracker"):
            tracking._resource_tracker._stop()
