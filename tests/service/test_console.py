"""The console, in headless Chromium against real servers."""

import asyncio
import contextlib
import copy
import itertools
import json
import os
import re
import shutil
import signal
import time
from typing import Literal
from urllib.parse import urlsplit

import pytest
from fastapi import APIRouter, FastAPI
from playwright.async_api import async_playwright, expect

import aiodag
import aiodag_server
from tests.service.graphs import Worker, all_graphs, graph, holding, shout
from tests.service.serving import serving, stats, status
from tests.support import PATIENCE, until

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HASTE = "{ const later = setTimeout; window.setTimeout = (call, ms) => later(call, ms / 4); }"
"""The page polls four times a second. Its figures go by the server's clock."""

expect.set_options(timeout=PATIENCE * 1000)


@aiodag.actor
class Stage:
    def light(self, value):
        return value

    def heavy(self, value):
        time.sleep(0.02)
        return value

    async def remote(self, value):
        await asyncio.sleep(0.2)
        return value

    def join(self, *values):
        return values[0]


@aiodag.flow
async def typed(
    count: int, /, mode: Literal["a", "b"] = "b", ratio: float = 0.5, *, loud: bool = True, note: str | None = None
) -> str:
    return repr((count, mode, ratio, loud, note))


def chain(*methods):
    with aiodag.InputNode() as inp:
        node = inp
        for method in methods:
            node = method.bind(node)
    return node


def console_graphs():
    front, back = Stage.options(name="front").bind(), Stage.options(name="back").bind()
    marked_up = Stage.options(name=MARKUP).bind()

    @aiodag.flow(inner=holding(Worker.options(name="holder").bind()), stages=chain(front.light, back.light, back.heavy))
    async def nested(inner, stages, value):
        return await stages.execute(value)

    with aiodag.InputNode() as inp:
        fan = back.join.bind(*(front.light.bind(inp) for _ in range(5)), inp)
    return all_graphs() | {
        "typed": typed,
        "nested": nested,
        "fan": fan,
        "long": chain(*[front.light, back.light] * 16),
        "narrow": aiodag.compile(chain(front.light, back.remote), max_inflight=2),
        "markup": graph(marked_up.light),
    }


@pytest.fixture(scope="module")
async def server():
    async with serving(aiodag_server.create_app(console_graphs(), launcher="inline")) as served:
        yield served


@pytest.fixture(scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser,
    ):
        yield browser


@pytest.fixture
async def page(browser):
    """Fails a test in which a script throws, breaks the security policy, or asks another host for something."""
    faults = []
    async with await browser.new_context() as context:
        await context.add_init_script(HASTE)
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and faults.append(request.url))
        yield page
    assert not faults


@pytest.fixture
def show(page, server):
    async def show(name):
        await page.goto(f"{server[1]}/#{name}")
        await expect(page.locator("nav [aria-current]")).to_have_text(name)

    return show


async def send(page, outcome="Done", **texts):
    for name, text in texts.items():
        await page.locator(f"[name={name}]").fill(text)
    await page.click("#send")
    await expect(page.locator("#progress")).to_contain_text(outcome)
    return await page.text_content("#output")


@contextlib.asynccontextmanager
async def load(http, name, body, clients):
    stopping = asyncio.Event()

    async def client():
        while not stopping.is_set():
            assert await status(http.post(f"/graphs/{name}", json=body)) == 200

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())
        yield
        stopping.set()


def node(page, name):
    return page.locator(f'[data-node="{name}"]')


async def test_the_files_need_no_key_but_a_route_of_the_users_at_the_root_wins_and_does():
    plain, with_route, with_router = (aiodag_server.create_app(shout, api_key="key") for _ in range(3))
    with_route.get("/")(lambda: "mine")
    routes = APIRouter()
    routes.get("/")(lambda: "mine")
    with_router.include_router(routes)
    async with serving(plain) as (http, _):
        async with http.get("/") as response:
            assert (response.status, response.content_type) == (200, "text/html")
            assert "default-src 'none'" in response.headers["content-security-policy"]
        assert await status(http.get("/console/main.js")) == 200
        assert await status(http.post("/")) == await status(http.get("/console/__init__.py")) == 401
        for headers, schemes in [({}, ["Bearer", "Basic"]), ({"x-requested-with": "console"}, ["Bearer"])]:
            async with http.get("/graphs", headers=headers) as response:
                assert [each.split()[0] for each in response.headers.getall("www-authenticate")] == schemes
    for app in (with_route, with_router):
        async with serving(app) as (http, _):
            assert await status(http.get("/")) == 401
            assert await status(http.get("/console")) == 200
            async with http.get("/", headers={"x-api-key": "key"}) as response:
                assert await response.json() == "mine"


async def test_a_router_leaves_the_root_alone():
    app = FastAPI()
    app.include_router(aiodag_server.router(shout))
    async with serving(app) as (http, _):
        assert await status(http.get("/")) == 404


async def test_it_asks_for_the_key_under_a_prefix_and_outlasts_the_server(page):
    inner = aiodag_server.create_app(shout, api_key=KEY)
    outer = FastAPI(lifespan=lambda _: inner.router.lifespan_context(inner))
    outer.mount("/some/prefix", inner)
    async with serving(outer) as (_, url):
        await page.goto(f"{url}/some/prefix")
        await page.fill("#key", "wrong")
        await page.press("#key", "Enter")
        await expect(page.locator("#key-note")).to_contain_text("refused")
        await page.fill("#key", KEY)
        await page.press("#key", "Enter")
        assert await send(page, prompt="hello") == "HELLO"
        await page.reload()
        assert await send(page, prompt="again") == "AGAIN"

        outer.routes.clear()
        await expect(page.locator("#offline")).to_be_visible()
        outer.mount("/some/prefix", aiodag_server.create_app(typed, api_key=KEY))
        await expect(page.locator("nav [aria-current]")).to_have_text("typed")
        await expect(page.locator("#offline")).to_be_hidden()
        await page.fill('[name="inp[0]"]', "7")
    await expect(page.locator("#offline")).to_be_visible()
    await send(page, "Failed")
    await expect(page.locator("#problem")).to_contain_text("The connection failed")


async def test_the_form_sends_every_kind_of_input(page, show):
    await show("repeat")
    await expect(page.locator("[name=times]")).to_have_value("2")
    assert await send(page, text="ab") == "abab"

    await show("positional")
    await page.fill('[name="inp[0]"]', "x")
    await page.fill('[name="inp[1]"]', "3")
    assert await send(page) == "xxx"

    await show("echo")
    assert await send(page, input="plain words") == "plain words"
    assert await send(page, input="[9007199254740993, 1.0]") == "[\n  9007199254740993,\n  1.0\n]"

    await show("typed")
    await page.fill('[name="inp[0]"]', "7")
    assert await send(page) == "(7, 'b', 0.5, True, None)"
    await page.select_option("[name=loud]", "false")
    await page.fill('[name="inp[2]"]', ".25")
    assert await send(page, note="hi") == "(7, 'b', 0.25, False, 'hi')"

    await show("summarize")
    await page.set_input_files("[name=scan]", {"name": "a.bin", "mimeType": "image/png", "buffer": bytes(range(256))})
    assert await send(page, title="a") == '{\n  "title": "a",\n  "size": 256\n}'


async def test_errors_are_shown_after_the_items_that_came_before(page, show):
    problem = page.locator("#problem")
    await show("repeat")
    await send(page, "Failed", times="-1")
    await expect(problem).to_contain_text(re.compile("422.*times"))

    await show("items")
    await expect(problem).to_be_hidden()
    await send(page, "Failed", items="[1,")
    await expect(problem).to_contain_text("items must be JSON")
    await page.select_option("[name=fail]", "true")
    assert await send(page, "3 items", items='["a", "b\\n", {"c": 1}]') == 'ab\n{"c":1}'
    await expect(problem).to_contain_text("500 Internal Server Error")


async def test_users_text_stays_text(page, show):
    await show("markup")
    assert await send(page, input=MARKUP) == MARKUP
    await expect(page.locator(".node strong")).to_have_text(f"{MARKUP}.light")
    await expect(page.locator("#actors td").first).to_have_text(MARKUP)
    assert await page.locator("img, b").count() == 0
    await show("fail")
    await send(page, "Failed", input="input")
    await expect(page.locator("#problem")).to_contain_text("secret input")


async def test_a_stream_shows_as_it_arrives_and_stop_cancels_it(page, show, journal):
    await show("endless")
    assert (await send(page, "2 items", journal=str(journal.path), pause="600")).startswith("first")
    assert journal.entries == []
    await page.click("#stop")
    await journal.sees("closed")
    await expect(page.locator("#progress")).to_contain_text("Stopped")

    await send(page, "Running")
    await expect(page.locator("#output")).to_contain_text("first")
    await show("items")
    await until(lambda: journal.entries == ["closed", "closed"])
    assert (
        await send(page, "the last 2 shown", items=json.dumps([each * 90_000 for each in "abc"]))
        == "b" * 90_000 + "c" * 90_000
    )


async def test_a_request_that_waits_is_listed_and_stop_cancels_it(page, show, http, journal):
    await show("wait")
    await send(page, "Running", input=str(journal.path))
    await expect(page.locator("#waiting tbody")).to_contain_text(re.compile(r"\.wait.*its method to return"))
    await page.click("#stop")
    await journal.sees("ended")
    await expect(page.locator("#send")).to_be_enabled()
    async with http.get("/graphs/wait") as response:
        assert (await response.json())["requests"]["outcomes"]["disconnected"] == 1


async def test_the_busiest_actors_heaviest_node_is_marked_inside_a_flow(page, show, http):
    heavy = node(page, "stages/back.heavy")
    async with load(http, "nested", [1], clients=6):
        await show("nested")
        await expect(heavy.locator(".badge")).to_have_text("bottleneck")
        await expect(page.locator(".marked")).to_have_count(1)
        await expect(page.locator("#verdict")).to_contain_text("The bottleneck is stages/back.heavy")
        # A call takes 20 ms or a little more, so there are at most 50 a second.
        await expect(heavy.locator("[data-figure=latency]")).to_have_text(re.compile(r"^[2-9]\d(\.\d)? ms$"))
        await expect(heavy.locator("[data-figure=rate]")).to_have_text(re.compile(r"^[1-4]\d(\.\d)?/s$"))
        await expect(page.locator("[data-total=capacity] .value")).to_have_text(re.compile(r"^≈ [1-4]\d(\.\d)?/s$"))
        await expect(page.locator("[data-figure=queue]", has_text=re.compile("^[1-6]$")).first).to_be_visible()
        await expect(node(page, "stages/front.light").locator("[data-figure=busy]")).to_have_text(re.compile(r"^\d%$"))
    await expect(node(page, "inner/hold/holder.hold").locator("[data-figure=rate]")).to_have_text("0/s")
    await expect(page.locator("#drawing text", has_text="in process")).to_have_count(1)


async def test_a_queue_at_the_entrance_with_idle_actors_is_put_down_to_max_inflight(page, show, http):
    async with load(http, "narrow", 1, clients=5):
        await show("narrow")
        await expect(page.locator("#verdict")).to_contain_text("The limit is max_inflight")
        await expect(node(page, "back.remote").locator(".badge")).to_have_text("slowest")


JUDGE = """async (samples) => {
    const history = new (await import("./console/figures.js")).History();
    const { verdictOn, capacityOf } = await import("./console/verdict.js");
    const figures = samples.map((each) => history.add(each)).at(-1);
    const verdict = verdictOn(figures);
    return { ...figures, nodes: Object.fromEntries(figures.nodes), verdict, capacity: capacityOf(figures, verdict) };
}"""


async def test_figures_and_verdicts_follow_from_the_differences_of_the_last_seconds(page, show, http):
    await show("narrow")
    async with http.get("/graphs/narrow") as response:
        before = await response.json() | {"clock": 100}
    before["requests"]["latency"] = {"bounds": [1, 2], "counts": [7, 7, 7], "seconds": 0}
    before["stats"]["inflight"] = 0
    long_ago = copy.deepcopy(before) | {"clock": 90}

    def later(node=(), actor=(), ok=0, waiting=(), sent=0):
        sample = copy.deepcopy(before) | {"clock": 105}
        figures = sample["stats"] | {"queued": 0, "waiting": list(waiting)}
        for counts, growth in [(figures["nodes"]["back.remote"], node), (figures["actors"]["back"], actor)]:
            counts.update({name: counts[name] + more for name, more in dict(growth).items()})
        next(each for each in figures["edges"] if each["source"] == "back.remote")["bytes"] += sent
        figures["nodes"]["front.light"]["calls"] += len(waiting)  # New arrivals are no sign that the held ones move.
        sample["requests"]["outcomes"]["ok"] += ok
        sample["requests"]["latency"]["counts"][1] += ok
        return page.evaluate(JUDGE, [long_ago, before, sample | {"stats": figures}])

    found = await later({"calls": 100, "batches": 25, "seconds": 2.5}, {"busy_seconds": 2.5}, ok=100)
    assert (found["rate"], found["capacity"]["value"], found["verdict"]["kind"]) == (20, "≈ 40/s", "easy")
    assert found["latency"] == pytest.approx({"median": 1.5, "p99": 1.99})
    assert [found["nodes"]["back.remote"][each] for each in ("latency", "batchSize")] == pytest.approx([0.1, 4])
    assert (await later())["verdict"]["kind"] == "idle"
    assert (await later(actor={"busy_seconds": 5}))["verdict"]["kind"] == "shared"
    old = [{"request": 1, "seconds": 11, "node": "back.remote", "actor": "back", "waits_for": "its method to return"}]
    assert (await later(waiting=old))["verdict"]["mark"] == "stuck"
    assert (await later(actor={"busy_seconds": 5}, waiting=old, sent=1))["verdict"]["mark"] == "bottleneck"
    before["stats"]["inflight"] = 1
    assert [(await later(ok=ok))["seconds"] for ok in (9, 10)] == [15, 5]


@pytest.mark.parametrize(("name", "calls", "arrows"), [("long", 32, 33), ("fan", 6, 12)])
async def test_no_node_covers_another(page, show, name, calls, arrows):
    await show(name)
    await expect(page.locator(".node")).to_have_count(calls)
    await expect(page.locator(".arrow")).to_have_count(arrows)
    boxes = await page.locator(".node, .terminal").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_lost_replicas_are_shown(page):
    pair = Worker.options(name="pair", replicas=2, max_restarts=0).bind()
    async with serving(aiodag_server.create_app(graph(pair.echo), launcher="local")) as (http, url):
        await page.goto(url)
        first, second = (await stats(http, "graph"))["actors"]["pair"]["pids"]
        os.kill(first, signal.SIGKILL)
        await expect(page.locator(".node")).to_contain_text("on pair \N{MULTIPLICATION SIGN}2 · 1 down")
        os.kill(second, signal.SIGKILL)
        await expect(page.locator(".node .badge")).to_have_text("down")
        await expect(page.locator("#verdict")).to_contain_text("Down: pair")
