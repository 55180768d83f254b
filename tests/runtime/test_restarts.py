"""A restarted replica equals the first, and an outage lasts no longer than its cause."""

import asyncio
import contextlib
import gc
import importlib
import os
import resource
import signal
import sys

import numpy
import psutil
import pytest

import aiodag
from aiodag.controller import backoff
from aiodag.launchers import modules
from aiodag.launchers.ray.host import RayHost
from tests.kit import Kit
from tests.support import until

MODULE = """
import os
import aiodag

@aiodag.actor(replicas=2, call_timeout=2)
class Model:
    def __init__(self, config):
        self.k = config["k"]

    def run(self, constant, journal):
        import imported_late

        if journal:
            journal.block_until("go")
        return "v1", imported_late.VERSION, self.k, constant, os.environ.get("AIODAG_TEST_SETTING")
"""


@pytest.fixture
def quick_tries(monkeypatch):
    monkeypatch.setattr(backoff, "_LONGEST_SECONDS", 0.01)


@pytest.mark.every_launcher
async def test_a_restart_has_the_first_arguments_constants_code_and_environment(
    compiled, launcher, tmp_path, monkeypatch, journal
):
    files = {tmp_path / "restarted.py": MODULE, tmp_path / "imported_late.py": 'VERSION = "v1"'}
    for path, text in files.items():
        path.write_text(text)
        monkeypatch.setitem(sys.modules, path.stem, None)
        del sys.modules[path.stem]
    monkeypatch.syspath_prepend(tmp_path)
    config, constant = {"k": 1}, bytearray(b"1")
    model = importlib.import_module("restarted").Model.bind(config)
    with aiodag.InputNode() as inp:
        graph = model.run.bind(constant, inp)
    async with compiled(graph) as dag:
        first = await dag.execute(None)
        assert first == ("v1", "v1", 1, b"1", None)
        config["k"], constant[:] = 2, b"2"
        for path, text in files.items():
            path.write_text(text.replace("v1", "second version"))
        if launcher != "inline":
            monkeypatch.setenv("AIODAG_TEST_SETTING", "changed")
        with pytest.raises(aiodag.ActorDiedError, match="call_timeout"):
            await dag.execute(journal)
        journal.write("go")
        assert await dag.call(model.run, b"1", None) == [first] * 2
        assert await asyncio.gather(*map(dag.execute, [None] * 8)) == [first] * 8


@aiodag.actor
class Loader(Kit):
    def __init__(self, weights):
        weights.read_text()


@pytest.mark.usefixtures("quick_tries")
async def test_requests_fail_during_an_outage_and_succeed_after_it(tmp_path, caplog):
    (weights := tmp_path / "weights").touch()
    loader = Loader.bind(weights)
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(loader.apply.bind(inp, 1))
    async with aiodag.compile(graph, launcher="local") as dag:
        for _ in range(2):
            weights.unlink()
            with pytest.raises(aiodag.ActorDiedError, match="exited with status 1"):
                await dag.execute(os._exit)
            for attempt in (lambda: dag.execute(str), lambda: dag.execute(str), lambda: dag.call(loader.pid)):
                with pytest.raises(aiodag.ActorDiedError, match="failed to restart: FileNotFoundError"):
                    await attempt()
            tries = dag.stats().actors["Loader"].restarts
            await until(lambda tries=tries: dag.stats().actors["Loader"].restarts > tries + 5)
            assert (dag.stats().ready, dag.stats().lost) == (False, None)
            weights.touch()
            await until(lambda: dag.stats().ready)
            assert await dag.execute(str) == "1"
            assert await dag.call(loader.echo, 2) == [2]
    assert "the actor Loader is back" in caplog.text


def test_tries_are_never_more_than_thirty_seconds_apart():
    pauses = [backoff.pause_after(failures) for failures in (1, 2, 5, 50, 10**6)]
    assert pauses == sorted(pauses)
    assert pauses[0] < 1 < pauses[-1] <= 30


async def test_an_actor_that_is_out_of_restarts_is_logged_and_reported(caplog):
    with aiodag.InputNode() as inp:
        graph = Kit.options(max_restarts=0).bind().apply.bind(inp, 1)
    async with aiodag.compile(graph, launcher="local") as dag:
        with pytest.raises(aiodag.ActorDiedError):
            await dag.execute(os._exit)
        assert "exited with status 1" in dag.stats().lost
        assert dag.stats().actors["Kit"].lost
    assert [each.levelname for each in caplog.records if "lost for good" in each.message] == ["ERROR"]


class NeedsFile:
    """A constant that cannot be loaded while its file is missing. It arrives as the file's status."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.stat, (self.path,)


@pytest.mark.usefixtures("quick_tries")
@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_graph_that_cannot_be_loaded_again_keeps_its_healthy_replicas_and_recovers(tmp_path, caplog, replicas):
    (path := tmp_path / "file").touch()
    with aiodag.InputNode():
        graph = Kit.options(replicas=replicas).bind().apply.bind(lambda _: os.getpid(), NeedsFile(path))
    async with aiodag.compile(graph, launcher="local") as dag:
        pids = dag.stats().actors["Kit"].pids
        path.unlink()
        os.kill(pids[0], signal.SIGKILL)
        await until(lambda: caplog.text.count("could not be installed again") >= backoff.TRIES_BEFORE_OUTAGE)
        if replicas == 2:
            assert await dag.execute() == pids[1]
        else:
            with pytest.raises(aiodag.ActorDiedError, match="installed again: FileNotFoundError"):
                await dag.execute()
        path.touch()

        async def restarted_one_answers():
            return dag.stats().ready and await dag.execute() not in pids

        await until(restarted_one_answers)


@contextlib.contextmanager
def no_free_descriptor():
    os.close(lowest_free := os.dup(0))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_large_values_take_no_descriptors_in_the_driver_or_in_an_actor_that_has_few_to_spare():
    def allow_few_more():
        os.close(lowest_free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * lowest_free, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    first, second = Kit.bind(), Kit.bind()
    with aiodag.InputNode() as inp:
        graph = second.echo.bind(first.echo.bind(inp))
    async with aiodag.compile(graph, launcher="local") as dag:
        await dag.execute(0)
        await asyncio.gather(*(dag.call(each.apply, allow_few_more) for each in (first, second)))
        processes = [psutil.Process(pid) for pid in (os.getpid(), *(a.pid for a in dag.stats().actors.values()))]
        before = [each.num_fds() for each in processes]
        for doublings in range(7):
            assert (await dag.execute(numpy.ones(70_000 << doublings, "u1"))).sum() == 70_000 << doublings
        await until(lambda: all(each.num_fds() <= count for each, count in zip(processes, before, strict=True)))


async def test_a_caller_that_is_out_of_descriptors_loses_a_large_result_but_no_actor():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().apply.bind(inp[0], inp[1])
    async with aiodag.compile(graph, launcher="local") as dag:
        with no_free_descriptor():
            assert await dag.execute(len, bytes(100_000)) == 100_000
            with pytest.raises(aiodag.NodeError, match="too many open files"):
                await dag.execute(bytes, 100_000)
        assert await dag.execute(bytes, 100_000) == bytes(100_000)
        assert dag.stats().actors["Kit"].restarts == 0


async def test_a_refusal_leaves_its_sequence_as_it_was(journal):
    def count(seen, _):
        seen.append(None)
        return len(seen)

    kit = Kit.bind()
    with aiodag.InputNode() as inp:
        graph = kit.apply.bind(count, aiodag.State(list), kit.apply_async.bind(inp, 0))
    async with aiodag.compile(graph, launcher="local", max_inflight=1, max_queued=0) as dag, dag.sequence() as sequence:
        for number, send in ((1, dag.execute), (3, sequence.execute)):
            running = send(asyncio.sleep)
            refused, stream = sequence.execute(asyncio.sleep), sequence.stream(asyncio.sleep)
            with pytest.raises(aiodag.OverloadedError):
                await refused
            await stream.aclose()
            await running
            assert await sequence.execute(asyncio.sleep) == number


@pytest.mark.parametrize("launcher_name", ["local", "inline"])
async def test_ray_options_that_are_ignored_are_named(launcher_name, caplog):
    with aiodag.InputNode():
        graph = Kit.options(replicas=2, ray_options={"runtime_env": {}, "memory": 1}).bind().pid.bind()
    async with aiodag.compile(graph, launcher=launcher_name):
        assert caplog.text.count("ignores these ray_options of Kit: runtime_env, memory") == 1


async def test_a_module_that_an_actor_puts_on_its_path_wins_over_one_beside_the_callers(tmp_path):
    def load():
        sys.path.insert(0, str(tmp_path))
        return importlib.import_module("chaos").OWNER

    (tmp_path / "chaos.py").write_text('OWNER = "the actor"')
    importlib.import_module("chaos")
    with aiodag.InputNode():
        graph = Kit.bind().apply.bind(load)
    async with aiodag.compile(graph, launcher="local") as dag:
        assert await dag.execute() == "the actor"


@pytest.mark.parametrize("launcher", ["ray"], indirect=True)
async def test_starting_actors_leaves_no_class_in_ray_for_each(compiled):
    with aiodag.InputNode() as inp:
        graph = Kit.options(replicas=2).bind().echo.bind(inp)
    async with compiled(graph) as dag:
        assert await dag.execute(1) == 1
    gc.collect()
    assert len(RayHost.__subclasses__()) == 1


@pytest.mark.parametrize("launcher", ["ray"], indirect=True)
async def test_a_running_actor_holds_no_copy_of_the_modules_in_rays_object_store(compiled):
    from ray._private.worker import global_worker

    def arguments_held():
        counts = global_worker.core_worker.get_all_reference_counts()
        return {name for name, count in counts.items() if count["submitted"]}

    # Ray puts only large arguments in its store.
    assert sum(len(each.text) for each in modules.collect().values()) > 100 << 10
    before = arguments_held()
    with aiodag.InputNode() as inp:
        graph = Kit.options(replicas=2).bind().echo.bind(inp)
    async with compiled(graph) as dag:
        assert await dag.execute(1) == 1
        await until(lambda: arguments_held() <= before)
