"""A Ray cluster that stays on this machine, for benchmarks and tests.

Left to itself, Ray listens on every interface, asks cloud metadata addresses where it runs (unless $HOME holds
a cluster file), and reports to its makers even that statistics are off.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Ray reads some of these when it is imported.
os.environ.update(LOOPBACK)


@contextlib.contextmanager
def private_home() -> Iterator[dict[str, str]]:
    """The rest of the environment for a process that starts Ray."""
    with tempfile.TemporaryDirectory(prefix="ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        yield {"HOME": home, "XDG_CACHE_HOME": cache, "RAY_TMPDIR": home}


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[dict[str, str]]:
    """Start a cluster and connect this process to it. Gives the environment in which another process can join."""
    import ray

    with private_home() as environment:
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
def ray_node(environment: Mapping[str, str], *options: str, prefix: Sequence[str] = ()) -> Iterator[int]:
    """Runs `ray start`, and gives the process group that holds all of the node. The caller waits for it to join."""
    command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += ["--object-store-memory=300000000", "--min-worker-port=0", "--max-worker-port=0", *options]
    with subprocess.Popen(
        command, env=os.environ | dict(environment), stdout=subprocess.DEVNULL, start_new_session=True
    ) as node:
        try:
            yield node.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)


@contextlib.contextmanager
def second_node(cluster: Mapping[str, str]) -> Iterator[str]:
    """Adds a node with two CPUs and the resource `far` to this process's cluster, and gives its id."""
    import ray

    def found() -> list[str]:
        return [node["NodeID"] for node in ray.nodes() if node["Alive"] and "far" in node["Resources"]]

    options = [f"--address={cluster['RAY_ADDRESS']}", "--num-cpus=2", '--resources={"far": 100}']
    with ray_node(cluster, *options) as group:
        _wait_until(found)
        yield found()[0]
        os.killpg(group, signal.SIGTERM)  # So that it signs off, and Ray does not go on placing actors there.
        _wait_until(lambda: not found())


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("Ray's list of nodes did not change")
        time.sleep(0.1)
