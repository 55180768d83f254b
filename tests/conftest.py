import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

import aiodag
from benchmarks.private_ray import private_ray
from tests.kit import Kit
from tests.support import ROOT, Journal

pytest_plugins = ["tests.selection"]

os.environ.pop("RAY_ADDRESS", None)
# By default Ray's workers yield to every other process, and starve beside the other parts of the suite.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Ray's spelling)
# Most workers that Ray starts ahead of need are never used, and each costs a second.
os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112
# Idle OpenMP threads spin, which on busy cores makes a model five times slower.
os.environ["GOMP_SPINCOUNT"] = "0"
# Local actors get this process's path, and other programs its environment.
sys.path.insert(0, STARTUP := str(ROOT / "tests/startup"))  # Debian has a sitecustomize of its own.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
gc.set_threshold(100_000)
# A shell's background job ignores Ctrl-C, and so would the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """With torch and transformers loaded, each collection of garbage would take half a second."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.fixture(scope="session")
def ray_cluster():
    pytest.importorskip("ray")
    with private_ray() as environment:
        yield environment


@pytest.fixture(scope="session", params=["inline", "local", "ray"])
def launcher(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture
def compiled(launcher):
    return lambda graph, **options: aiodag.compile(graph, launcher=launcher, **options)


@pytest.fixture(scope="session")
async def kits(launcher):
    """Three actors that an open graph keeps running, and linked to each other, from test to test."""
    a, b, c = (Kit.options(name=name).bind() for name in "abc")
    with aiodag.InputNode() as inp:
        ring = a.echo.bind(c.echo.bind(b.echo.bind(a.echo.bind(inp))))
    # Later actors are forked from the same process as these, and nearly all import a test's file.
    with mock.patch.dict(os.environ, TESTS_PRELOAD="numpy psutil pytest"):
        dag = await aiodag.compile(ring, launcher=launcher)
    async with dag:
        yield a, b, c


@pytest.fixture
def preload(monkeypatch):
    """Has the process that forks local actors import these modules, so that several actors pay for them once."""

    def preload(*modules):
        monkeypatch.setenv("TESTS_PRELOAD", " ".join(modules))

    return preload


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


def _children(pid):
    """psutil would read every process on the machine, twice for each test."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += listing.read_text().split()
    return found


def _processes(parent, is_own=True):
    for pid in _children(parent):
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            if "RayHost" in command or "aiodag.launchers" in command or (is_own and "/ray/" not in command):
                yield pid, command
            yield from _processes(pid, is_own=False)


def _resources(with_segments):
    found = {task for task in asyncio.all_tasks() if task is not asyncio.current_task()}
    found |= {each for each in threading.enumerate() if each.name.startswith("aiodag ")}
    found |= set(_processes(os.getpid()))
    # Ray opens and closes TCP connections and pipes of its own at any time.
    with_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    unix = {each.fd for each in psutil.Process().net_connections("unix")} if with_ray else ()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            is_segment = with_segments and "memfd:aiodag" in target
            if descriptor in unix or (target.startswith("socket:") and not with_ray) or is_segment:
                found.add((descriptor, target))
    if with_segments:
        found |= {line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:aiodag" in line}
    return found


@pytest.fixture(autouse=True)
async def no_leaks(request):
    """Fails a test that leaves a task, thread, process or descriptor, or an error that nobody handled."""
    # Actors that outlive the test keep their shared memory.
    with_segments = not any(task.get_name().startswith("aiodag actor") for task in asyncio.all_tasks())
    loop = asyncio.get_running_loop()
    unhandled = []
    loop.set_exception_handler(lambda _, context: unhandled.append(context))
    before = _resources(with_segments)
    yield unhandled
    if hub := sys.modules.get("huggingface_hub"):
        hub.close_session()  # It keeps its connections for the next download.
    ended = loop.time()
    while (left := _resources(with_segments) - before) and loop.time() < ended + 15:
        if loop.time() > ended + 0.1:  # Most of what is left is closing, and needs no collection.
            gc.collect()
        await asyncio.sleep(0.005)
    assert not left, f"left behind: {left}"
    assert not unhandled


@pytest.fixture
def in_processes(launcher):
    if launcher == "inline":
        pytest.skip("it kills actors or tells them by their pids, and inline actors share the test's own process")
