"""Lets a Ray node start on busy cores.

A raylet aborts unless its agents tell it their ports within 15 s, and no setting changes that. So it is told first.
"""

import contextlib
import inspect
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

NOT_IN_USE = -1


@contextlib.contextmanager
def agents_may_be_late() -> Iterator[None]:
    """Holds for the nodes that this process starts meanwhile. They export no metrics."""
    from ray._private import services
    from ray._raylet import persist_port  # type: ignore[attr-defined]  # Its stubs lack it.

    start_raylet = services.start_raylet

    def start_with_ports(*args: Any, **options: Any) -> Any:
        node = inspect.signature(start_raylet).bind(*args, **options).arguments
        for name in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"):
            persist_port(node["session_dir"], node["node_id"], name, NOT_IN_USE)
        # The system gives a bound port to nobody else, but a server that asks for it may listen there.
        holder = holders.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return start_raylet(*args, **options | {"runtime_env_agent_port": holder.getsockname()[1]})

    with contextlib.ExitStack() as holders, mock.patch.object(services, "start_raylet", start_with_ports):
        yield
