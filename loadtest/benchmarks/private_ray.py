"""A Ray cluster that stays on this machine, for benchmarks and tests.

Left to itself, Ray listens on every interface, asks cloud metadata addresses where it runs (unless $HOME holds
a cluster file), and reports to its makers even that statistics are off.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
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
