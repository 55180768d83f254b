"""Starts a Ray cluster that stays on this machine, for benchmarks and tests.

Left to itself, Ray listens on every interface, asks cloud metadata addresses where it runs (unless $HOME holds
a cluster file), and reports to its makers even that statistics are off.
"""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.ray_agents import agents_may_be_late

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Ray reads some of these when it is imported.
os.environ.update(LOOPBACK)


@contextlib.contextmanager
def _private_home() -> Iterator[dict[str, str]]:
    """Gives the rest of the environment for a process that starts Ray."""
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        yield {"HOME": home, "XDG_CACHE_HOME": cache, "RAY_TMPDIR": home}


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[dict[str, str]]:
    """Start a cluster and connect this process to it. Gives the environment in which another process can join."""
    import ray

    with _private_home() as environment, agents_may_be_late():
        with mock.patch.dict(os.environ, environment):
            context = ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=1 << 30,
                logging_level=logging.ERROR,
                **{"num_cpus": 2, **options},
            )
        try:
            yield environment | {"RAY_ADDRESS": context.address_info["gcs_address"]}
        finally:
            ray.shutdown()


@contextlib.contextmanager
def second_node(cluster: Mapping[str, str]) -> Iterator[str]:
    """Adds a node with two CPUs and the resources `far` and `rare` to this process's cluster, and gives its id.

    Not by `ray start --address`, which Ray refuses on a cluster that is held to loopback.
    """
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    def is_listed() -> bool:
        return any(each["Alive"] and each["NodeID"] == node.node_id for each in ray.nodes())

    parameters = RayParams(
        gcs_address=cluster["RAY_ADDRESS"],
        num_cpus=2,
        resources={"far": 100, "rare": 1},
        object_store_memory=1 << 30,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    parameters.dashboard_agent_listen_port = None
    with mock.patch.dict(os.environ, cluster):
        node = Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
    try:
        _wait_until(is_listed)
        yield node.node_id
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
    _wait_until(lambda: not is_listed())


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("Ray's list of nodes did not change")
        time.sleep(0.1)
