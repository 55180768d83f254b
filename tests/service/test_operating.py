"""Changing a service while it runs: reloads, the admin's route, and functions and apps as the TARGET."""

import asyncio
import functools
import pathlib
import signal
from typing import Literal

import pytest

import aiodag
import aiodag_server
from aiodag_server.errors import UsageError
from aiodag_server.running.keywords import call_with
from tests.runtime.versions import Model, flag, one_stage
from tests.service.operated import APP, operated
from tests.service.serving import connection, read_reply, run_command, serving, stats, status
from tests.support import until

pytestmark = pytest.mark.slow


async def test_an_edit_is_served_with_no_failed_request_and_a_bad_one_changes_nothing(tmp_path):
    async with operated(tmp_path, "--reload") as service:
        first = await service.ask()
        await service.reloaded(lambda: service.edit('"f1"', '"f2"'))
        assert await service.ask() == first | {"flow": "f2"}, "an edit to the flow alone keeps the model"

        with flag(gate := tmp_path / "gate"):
            old = [asyncio.create_task(service.ask(gate=str(gate), refuses=each)) for each in (False, True)]
            old.append(asyncio.create_task(service.ask("graph", gate=str(gate))))
            await until(lambda: running(service, 3))
            await service.reloaded(lambda: service.edit('"w1"', '"w2"'))
            assert (await service.ask())["weights"] == (await service.ask("graph"))["weights"] == "w2"
        assert [each["weights"] for each in await asyncio.gather(*old)] == ["w1", "refused", "w1"]

        assert "these weights are broken" in await service.reloaded(lambda: service.edit('"w2"', '"broken"'))
        assert "SyntaxError" in await service.reloaded(lambda: service.edit('"broken"', '"w3'))
        assert ((await service.ask())["weights"], await service.metric("aiodag_graph_version")) == ("w2", 2 * 3)
        service.edit('"w3', '"stuck"')
        await until((tmp_path / "stuck").exists)
        assert "given up" in await service.reloaded(lambda: service.edit('"stuck"', '"w3"'))
        await service.reloaded(lambda: service.edit('"graph": graph}', '"renamed": graph}'))
        assert ((await service.ask("renamed"))["weights"], await service.ask("graph")) == ("w3", 404)
        assert await service.metric('aiodag_requests_total{graph="ask",outcome="ok"') == 6


OWN_APP = """
import aiodag, aiodag_server

@aiodag.flow
async def ask():
    import helper
    return helper.ANSWER

app = aiodag_server.create_app({"ask": ask})
"""


async def test_a_module_that_a_flow_imports_late_is_watched_and_an_apps_counters_go_on(tmp_path):
    (tmp_path / "helper.py").write_text("ANSWER = 1")
    async with operated(tmp_path, "--reload", source=OWN_APP, name="app") as service:
        for answer in (1, 2):
            assert await service.ask() == answer
            await service.reloaded(functools.partial(service.edit, str(answer), str(answer + 1), "helper.py"))
        assert await service.ask() == 3
        assert await service.metric('aiodag_requests_total{graph="ask",outcome="ok"') == 3


WITH_AN_INDEX = """
import os, weakref
import aiodag, aiodag_server

class Index: ...

index, version = Index(), 1
weakref.finalize(index, os.makedirs, f"{os.path.dirname(__file__)}/freed/{version}", exist_ok=True)

@aiodag.flow
async def ask():
    return version

plain, compiled, app = {"ask": ask}, {"ask": aiodag.compile(ask)}, aiodag_server.create_app({"ask": ask})
"""


@pytest.mark.parametrize("name", ["plain", "compiled", "app"])
async def test_a_reload_frees_what_the_old_versions_modules_hold(tmp_path, name):
    async with operated(tmp_path, "--reload", source=WITH_AN_INDEX, name=name) as service:
        for version in (1, 2):
            assert await service.ask() == version
            await service.reloaded(functools.partial(service.edit, f"Index(), {version}", f"Index(), {version + 1}"))
            await until((tmp_path / f"freed/{version}").exists)


async def running(service, count):
    return await service.metric("aiodag_requests_inflight") == count


async def test_an_app_is_served_with_the_limits_is_reloaded_and_drains(tmp_path):
    flags = ["--max-inflight=1", "--max-queued=1", "--max-body-bytes=500", "--api-key=k"]
    async with operated(tmp_path, *flags, source=APP, name="app") as service:
        assert await service.ask() == 401
        service.http.headers["x-api-key"] = "k"
        first = await service.ask()
        assert await service.ask(gate="x" * 500) == 413
        head = b"POST /graphs/ask HTTP/1.1\r\nx-api-key: k\r\ntransfer-encoding: chunked\r\n\r\n"
        async with connection(service.url, head + b"200\r\n" + b" " * 512) as (reader, _):
            assert (await read_reply(reader))[0] == 413
        service.edit('"f1"', '"f2"')
        await service.reloaded(lambda: service.process.send_signal(signal.SIGHUP))
        assert await service.ask() == first | {"flow": "f2"}
        with flag(gate := tmp_path / "gate"):
            asking = [asyncio.create_task(service.ask(gate=str(gate))) for _ in range(3)]
            await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            service.process.terminate()
            await until(lambda: "Finishing" in service.log)
        assert sorted(await asyncio.gather(*asking), key=str) == [429, *[first | {"flow": "f2"}] * 2]
        await until(lambda: service.process.poll() is not None)
        assert service.process.returncode == 0


async def test_only_the_admin_key_scales_and_bad_input_changes_nothing():
    graphs = {"m": one_stage(Model.bind())}
    async with serving(aiodag_server.create_app(graphs, launcher="inline", api_key="user", admin_key="admin")) as (
        http,
        url,
    ):

        async def put(key, path="m/actors/Model", **body):
            async with http.put(f"/graphs/{path}", json=body, headers={"x-api-key": key}) as response:
                return response.status, await response.json()

        for expected, cause, reply in [
            (401, "admin key", await put("user", replicas=2)),
            (401, "admin key", await put("", "nothing/actors/x", replicas=2)),
            (404, "no graph named 'n'", await put("admin", "n/actors/Model", replicas=2)),
            (404, "no actor named 'x'; it has these: Model", await put("admin", "m/actors/x", replicas=2)),
            (422, "not -1", await put("admin", replicas=-1)),
            (422, "not 1.5", await put("admin", replicas=1.5)),
            (422, "such as", await put("admin", replica=2)),
            (422, "'most'", await put("admin", replicas={"most": 2})),
        ]:
            assert (reply[0], cause in reply[1]["detail"]) == (expected, True), reply
        assert await status(http.post("/graphs/m", json=1, headers={"x-api-key": "admin"})) == 401
        http.headers["x-api-key"] = "user"
        assert (await stats(http, "m"))["actors"]["Model"]["wanted_replicas"] == 1
        del http.headers["x-api-key"]
        assert await put("admin", replicas={"min": 2}) == (
            200,
            {"graph": "m", "actor": "Model", "replicas": 2, "ready": 2},
        )
        command = await asyncio.to_thread(run_command, "scale", "m", "Model", "3", "--url", url, "--admin-key=admin")
        assert command.stdout == "m: Model has 3 of 3 replicas ready\n"
    async with serving(aiodag_server.create_app(graphs, launcher="inline")) as (http, _):
        assert await status(http.put("/graphs/m/actors/Model", json={"replicas": 2})) == 404


async def test_the_routes_follow_a_dag_that_its_owner_updates():
    @aiodag.flow
    async def before(x: int):
        return x

    @aiodag.flow
    async def after(prompt: str, times: int = 2):
        yield prompt * times

    async with aiodag.compile(before) as dag, serving(aiodag_server.create_app({"f": dag})) as (http, _):
        assert "prompt" not in str((await (await http.get("/openapi.json")).json())["paths"]["/graphs/f"])
        await dag.update(after)
        assert await status(http.post("/graphs/f", json={"x": 1})) == 422
        assert '"aaa"' in await (await http.post("/graphs/f", json={"prompt": "a", "times": "3"})).text()
        assert "prompt" in str((await (await http.get("/openapi.json")).json())["paths"]["/graphs/f"])
        assert (await (await http.post("/v1/completions", json={"prompt": "b"})).json())["choices"][0]["text"] == "bb"


def build(
    weights: pathlib.Path, size: int | None = 1, fast=False, names: tuple[str, ...] = (), kind: Literal["a"] = "a"
):
    return weights, size, fast, names


def test_keywords_are_converted_by_their_annotations():
    given = ["weights=a=1", "size=3", "fast=yes", 'names=["x"]']
    assert call_with(build, given) == (pathlib.Path("a=1"), 3, True, ("x",))
    assert call_with(build, ["weights=1", "size=null"])[:2] == (pathlib.Path("1"), None)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (
            ["weights=a", "sise=1"],
            r"--set sise: build does not take that \(did you mean 'size'\?\). It takes weights, size",
        ),
        (["weights=a", "size=big"], "--set size=big: Input should be a valid integer"),
        (["weights=a", "kind=b"], "--set kind=b: Input should be 'a'"),
        (["weights"], "takes key=value, not 'weights'"),
        ([], "build needs --set weights="),
    ],
)
def test_a_wrong_keyword_is_named(given, cause):
    with pytest.raises(UsageError, match=cause):
        call_with(build, given)
