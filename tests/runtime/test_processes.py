"""Whole programs: how they start and end, and what they leave behind."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import aiodag
from tests.kit import Kit
from tests.support import PATIENCE, ROOT, blocking_until, is_running, until

PROGRAM = """
import asyncio, os, sys, time
from pathlib import Path
import aiodag

@aiodag.actor
class Sleeper:
    def run(self, data):
        Path("pid.tmp").write_text(str(os.getpid()))
        Path("pid.tmp").rename("pid")
        time.sleep(600)

with aiodag.InputNode() as inp:
    graph = Sleeper.bind().run.bind(inp)

async def never_closes():
    dag = await aiodag.compile(graph, launcher=sys.argv[1])
    dag.execute(bytes(1 << 20))
    while not Path("pid").exists():
        await asyncio.sleep(0.01)

async def waits():
    async with aiodag.compile(graph, launcher=sys.argv[1]) as dag:
        await dag.execute(bytes(1 << 20))

asyncio.run(globals()[sys.argv[2]]())
"""


@pytest.mark.every_launcher
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL], ids=["no close", "Ctrl-C", "SIGKILL"])
def test_a_program_that_ends_during_a_long_call_leaves_nothing(launcher, request, tmp_path, ending):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    if launcher == "ray":
        environment |= request.getfixturevalue("ray_cluster")
    shared_memory = set(os.listdir("/dev/shm"))
    command = [sys.executable, "program.py", launcher, "waits" if ending else "never_closes"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as program:
        try:
            blocking_until((tmp_path / "pid").exists)
            if ending:
                program.send_signal(ending)
            # With Ray loaded, Python reports an uncaught KeyboardInterrupt as it does any exception.
            assert program.wait(PATIENCE) == (1 if (launcher, ending) == ("ray", signal.SIGINT) else -(ending or 0))
        finally:
            program.kill()
    blocking_until(lambda: not is_running(int((tmp_path / "pid").read_text())))
    blocking_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory)
    assert not list(tmp_path.glob("aiodag-*"))


def run(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def test_neither_the_caller_nor_a_plain_actor_loads_ray_or_torch():
    done = run("""
        import asyncio, sys
        import aiodag, aiodag.client

        @aiodag.actor
        class Plain:
            def heavy(self):
                return {"ray", "torch", "numpy"} & set(sys.modules)

        async def main():
            with aiodag.InputNode():
                graph = Plain.bind().heavy.bind()
            async with aiodag.compile(graph) as dag:
                print(await dag.execute(), Plain().heavy())

        asyncio.run(main())
    """)
    assert (done.stdout, done.stderr) == ("set() set()\n", "")


async def test_idle_actors_sleep():
    with aiodag.InputNode() as inp:
        graph = inp
        for _ in range(8):
            graph = Kit.bind().echo.bind(graph)
    async with aiodag.compile(graph, launcher="local") as dag:
        await asyncio.gather(*map(dag.execute, range(1000)))
        processes = [psutil.Process(actor.pid) for actor in dag.stats().actors.values()]

        async def none_wakes_for_a_second():
            before = [(each.num_ctx_switches(), each.cpu_times()) for each in processes]
            await asyncio.sleep(1)
            return before == [(each.num_ctx_switches(), each.cpu_times()) for each in processes]

        await until(none_wakes_for_a_second)
        assert await dag.execute(1) == 1


CACHING_SCRIPT = """
import asyncio, functools, aiodag

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@aiodag.actor
class Maths:
    @functools.lru_cache(2)
    def run(self, n):
        return fibonacci(n)

async def main():
    with aiodag.InputNode() as inp:
        graph = Maths.bind().run.bind(inp)
    async with aiodag.compile(graph) as dag:
        print(await dag.execute(80))

asyncio.run(main())
"""


def test_a_script_may_use_cached_functions():
    assert subprocess.check_output([sys.executable, "-c", CACHING_SCRIPT]) == b"23416728348467685\n"


LARGE_ECHO = """
import asyncio, aiodag
from tests.kit import Kit

async def main():
    with aiodag.InputNode() as inp:
        graph = Kit.bind().echo.bind(Kit.bind().echo.bind(inp))
    async with aiodag.compile(graph) as dag:
        print(len(await dag.execute(bytes(100_000_000))))

asyncio.run(main())
"""


def test_large_values_need_no_room_in_dev_shm():
    small_shm = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    assert subprocess.check_output([*small_shm, sys.executable, "-c", LARGE_ECHO], cwd=ROOT) == b"100000000\n"


def test_a_program_ends_while_an_actor_of_its_unclosed_graph_is_being_stopped(tmp_path):
    times_out = """
    async def times_out():
        dag = await aiodag.compile(graph, launcher="local", call_timeout=0.1)
        await dag.execute(1)

    asyncio.run(times_out())
    """
    (tmp_path / "app.py").write_text(PROGRAM[: PROGRAM.index("asyncio.run(")] + textwrap.dedent(times_out))
    ended = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert "ActorDiedError" in ended.stderr
