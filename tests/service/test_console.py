"""The console, in headless Chromium against real servers."""

import asyncio
import contextlib
import copy
import io
import itertools
import json
import os
import re
import shutil
import signal
import wave
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import pytest
from fastapi import APIRouter, FastAPI
from playwright.async_api import async_playwright, expect

import aiodag
import aiodag_server
from tests.loadtest.known import Command
from tests.runtime.versions import Holder, one_stage
from tests.service.console_graphs import MARKUP, Stage, chain, typed, words
from tests.service.graphs import shout
from tests.service.media_graphs import digest, picture
from tests.service.serving import serve_command, serving, session_with, stats, status
from tests.support import PATIENCE, ROOT, until

GRAPHS = "tests.service.console_graphs"
KEY = "open-sesame"
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 660}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HASTE = "{ const later = setTimeout; window.setTimeout = (call, ms) => later(call, ms / 5); }"
"""The page polls five times a second. Its metrics go by the server's clock."""

expect.set_options(timeout=PATIENCE * 1000)


def with_comments(app):
    """Puts a comment, as a silent stream gets, before each part of an event stream."""

    async def commented(scope, receive, send):
        async def send_with_comment(message):
            if message.get("body", b"").startswith((b"data: ", b"event: ")):
                message = message | {"body": b": data: 1\n\n" + message["body"]}
            await send(message)

        await app(scope, receive, send_with_comment)

    return commented


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    """A process, which holds the browser's idle connections, and whose actors do not block this loop."""
    log = tmp_path_factory.mktemp("console") / "log"
    with serve_command(f"{GRAPHS}:served", "--launcher=inline", log=log, cwd=ROOT) as (_, url):
        async with session_with(url) as http:
            yield http, url


@pytest.fixture(scope="module")
async def tab():
    """One for all tests, because a new one costs more than most of them."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser,
    ):
        page, faults = await browser.new_page(viewport=LAPTOP), []
        await page.add_init_script(HASTE)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: is_elsewhere(request.url) and faults.append(request.url))
        yield page, faults


@pytest.fixture
async def page(tab, server):
    """Fails a test in which a script throws, breaks the security policy, or asks another host for something."""
    page, faults = tab
    faults.clear()
    yield page
    await page.goto(f"{server[1]}/healthz")  # On the same site, so that the browser keeps its process.
    await page.set_viewport_size(LAPTOP)
    assert not faults


@pytest.fixture
def show(page, server):
    async def show(name):
        await page.goto(f"{server[1]}/#{name}")
        await expect(page.locator("nav [aria-current]")).to_have_text(name)

    return show


def is_elsewhere(url):
    return urlsplit(url.removeprefix("blob:")).hostname != "127.0.0.1"


async def send(page, outcome="Done", **texts):
    for name, text in texts.items():
        await page.locator(f"[name={name}]").fill(text)
    await page.press("#send", "Enter")  # A click would wait for several frames.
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


def total(page, name):
    return page.locator(f'[data-total="{name}"] .value')


async def metric(locator):
    return float(re.search(r"[\d.]+", await locator.text_content())[0])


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


async def test_comments_in_an_event_stream_are_no_items(page):
    async with serving(with_comments(aiodag_server.create_app(words))) as (_, url):
        await page.goto(url)
        assert await send(page, "2 items", prompt="a,b") == "AB"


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


async def test_files_are_sent_and_an_image_or_a_sound_is_shown(page, show):
    def file(content):
        return {"name": 'a "b".png', "mimeType": "image/png", "buffer": content}

    await show("flip")
    await page.set_input_files("[type=file]", file(picture("JPEG")))
    assert "image/png" in await send(page)
    await expect(page.locator("#media img")).to_have_js_property("naturalWidth", 40)
    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(32_000))
    await show("halves")
    await page.set_input_files("[type=file]", file(sound.getvalue()))
    await send(page)
    await expect(page.locator("#media > *")).to_have_js_property("duration", 2)
    await show("describe")
    await page.set_input_files("[name=file]", file(b""))
    await page.set_input_files("[name=extras]", [file(b"a"), file(b"b")])
    assert json.loads(await send(page))["extras"] == [digest(b"a"), digest(b"b")]


async def test_live_input_is_sent_from_files_or_line_by_line(page, show):
    await show("measure")
    await page.set_input_files("[type=file]", {"name": "a", "mimeType": "audio/wav", "buffer": bytes(3_000_000)})
    assert await send(page) == "3000000"
    await show("shout")
    await page.check("[name='keep open']")
    await send(page, "2 items", words="one\ntwo")
    await page.fill("[name=words]", "<b>")
    await page.press("text=Send more", "Enter")
    await expect(page.locator("#output")).to_contain_text("<B>!")
    await page.fill("[name=words]", "last")
    await page.press("text=End input", "Enter")
    await expect(page.locator("#output")).to_contain_text("LAST!")
    await expect(page.locator("#progress")).to_contain_text("Done")


async def test_a_browsers_own_form_is_taken_with_the_controls_that_were_left_empty(page, server):
    await page.goto(f"{server[1]}/healthz")
    controls = "<input type=file name=file><input type=file name=extras><input name=note><input name=count type=number>"
    await page.set_content(f"<form method=post enctype=multipart/form-data action=/graphs/describe>{controls}</form>")
    await page.set_input_files("[name=file]", {"name": '../"猫";.txt', "mimeType": "text/plain", "buffer": b"\r\n"})
    async with page.expect_navigation() as reply:
        await page.evaluate("document.forms[0].submit()")
    text = await (await reply.value).text()
    assert json.loads(text) == {"file": digest(b"\r\n"), "note": "", "count": 1, "extras": []}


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


async def test_examples_give_answers_and_text_is_sent_as_text(page, show):
    await show("chat")
    example = await page.get_attribute("[name=messages]", "placeholder")
    assert await send(page, messages=example) == "'user'!\n"
    assert await send(page, messages="", prompt="2024") == "'2024'!\n"
    assert await send(page, prompt="[20, 24]") == "[20, 24]!\n"
    await page.get_by_label("Send prompt as").select_option("text")
    assert await send(page, prompt="[2024]") == "'[2024]'!\n"

    for name, answer in [("chat", "'user'!\n"), ("typed", "(1, 'b', 0.5, True, None)"), ("cut", "aGk=")]:
        await show(name)
        await page.click("#example")
        assert await send(page) == answer


async def test_a_chat_shows_only_its_text_and_is_timed_to_its_first_word(page, show, journal):
    progress = page.locator("#progress")
    await show("chat")
    assert await send(page, "Running", prompt="a", journal=str(journal.path)) == ""
    await expect(progress).to_have_text(re.compile(r"^Running · [\d.]+ s · 0 items$"))
    journal.write("go")
    await expect(progress).to_have_text(re.compile(r"2 tokens · first after [\d.]+ s · finish reason: length$"))
    assert await page.inner_text("#output") == "'a'!\n"
    await expect(total(page, "first item")).to_have_text(re.compile(r"^[\d.]+ s$|^\d{3} ms$"))


async def test_items_stay_apart_unless_they_are_pieces_of_one_text(page, show):
    async def shown(prompt):
        await send(page, prompt=prompt)
        return await page.inner_text("#output")

    await show("words")
    assert await shown("hello,there") == "HELLO\nTHERE"
    assert await shown("2024") == "2024"
    assert await shown("hel,lo, there") == "HELLO THERE"
    await page.uncheck("#join")
    assert await shown("hel,lo, there") == "HEL\nLO\n THERE"


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
async def test_the_reply_is_in_view_and_the_input_outlasts_a_switch(page, show, size):
    await page.set_viewport_size(size)
    await show("chat")
    await page.fill("[name=max_tokens]", "100")
    await page.fill("[name=prompt]", "kept")
    await page.press("[name=prompt]", "Control+Enter")
    await expect(page.locator("#progress")).to_contain_text("200 tokens")
    for part in ("#stop", "#progress", "#output"):
        await expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    await show("echo")
    await show("chat")
    await expect(page.locator("[name=prompt]")).to_have_value("kept")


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
        await expect(heavy.locator("[data-metric=latency]")).to_have_text(re.compile(r"^[2-9]\d(\.\d)? ms$"))
        await expect(heavy.locator("[data-metric=rate]")).to_have_text(re.compile(r"^[1-4]\d(\.\d)?/s$"))
        await expect(total(page, "capacity")).to_have_text(re.compile(r"^≈ [1-4]\d(\.\d)?/s$"))
        await expect(page.locator("[data-metric=queue]", has_text=re.compile("^[1-6]$")).first).to_be_visible()
        await expect(node(page, "stages/front.light").locator("[data-metric=busy]")).to_have_text(re.compile(r"^\d%$"))
    await expect(node(page, "inner/hold/holder.hold").locator("[data-metric=rate]")).to_have_text("0/s")
    await expect(page.locator("#drawing text", has_text="in process")).to_have_count(1)


async def test_a_queue_at_the_entrance_with_idle_actors_is_put_down_to_max_inflight(page, show, http):
    async with load(http, "narrow", 1, clients=5):
        await show("narrow")
        await expect(page.locator("#verdict")).to_contain_text("The limit is max_inflight")
        await expect(node(page, "back.remote").locator(".badge")).to_have_text("slowest")


async def test_an_overload_shows_its_losses_and_the_true_capacity_and_its_report_warns(page, show, server, tmp_path):
    report = tmp_path / "report.html"
    flags = {"body": 1, "rate": 150, "timeout": 1, "duration": 600, "html": report}
    async with Command(tmp_path).started(f"{server[1]}/graphs/heavy", **flags) as (process, finish):

        async def has_lost_some():
            async with server[0].get("/graphs/heavy") as response:
                return (await response.json())["requests"]["outcomes"]["disconnected"] > 20

        await until(has_lost_some)
        await show("heavy")
        await expect(page.locator("#verdict")).to_contain_text(
            re.compile(r"The bottleneck is apart.heavy.*\d% of requests get no answer \(clients gave up\)", re.S)
        )
        await expect(page.locator("[data-total=errors].bad")).to_contain_text("disconnected")

        async def is_what_the_node_does():
            answered, capacity = await metric(total(page, "rate")), await metric(total(page, "capacity"))
            calls = await metric(page.locator("[data-metric=rate]"))
            return 2 * answered < capacity == pytest.approx(calls, rel=0.3)

        await until(is_what_the_node_does)
        process.send_signal(signal.SIGINT)
        done = await finish()
    assert f"Warning: {done.report['failed']:,} of {done.report['requests']:,} requests failed" in done.stdout
    await page.goto(f"{server[1]}/healthz")
    await page.set_content(report.read_text())
    await expect(page.locator(".warning", has_text="requests failed")).to_be_visible()
    await expect(page.get_by_text("requests succeeded")).to_have_css("border-left-color", "rgb(224, 160, 16)")


async def test_a_stage_that_awaits_is_named_and_is_the_bottleneck_if_calls_queue_in_it(page, show, http):
    verdict = page.locator("#verdict")
    for _ in range(5):
        assert await status(http.post("/graphs/threaded", json=1)) == 200
    async with load(http, "threaded", 1, clients=24):
        await show("threaded")
        await expect(verdict).to_contain_text("The bottleneck is back.threaded")
        await expect(node(page, "back.threaded").locator(".badge")).to_have_text("bottleneck")
        await expect(total(page, "capacity")).to_have_text(re.compile(r"^≈ [1-5]?\d(\.\d)?/s$"))
    async with load(http, "remote", 1, clients=8):
        await show("remote")
        await expect(verdict).to_contain_text("Requests spend longest in back.remote")
        await expect(total(page, "capacity")).to_contain_text("≥")


NOTE_VERDICTS = """(verdict) => {
    window.kinds = new Set();
    new MutationObserver(() => kinds.add(verdict.dataset.kind)).observe(verdict, { attributes: true });
}"""


async def test_one_slow_call_raises_no_alarm(page, show, journal):
    await show("block")
    await page.locator("#verdict").evaluate(NOTE_VERDICTS)
    await send(page, "Running", input=str(journal.path))
    await expect(page.locator("#waiting tbody")).to_contain_text("apart.block")
    await expect(page.locator("[data-metric=busy]")).to_have_text(re.compile(r"^([7-9]\d|100)%$"))
    await expect(page.locator("#verdict")).to_contain_text("One request is running")
    journal.write("go")
    await expect(total(page, "capacity")).to_contain_text("≈")
    assert await page.evaluate("[...kinds]") == ["idle"]


JUDGE = """async (samples) => {
    const history = new (await import("./console/metrics.js")).History();
    const { verdictOn } = await import("./console/verdict.js");
    const { capacityOf } = await import("./console/capacity.js");
    const metrics = samples.map((each) => history.add(each)).at(-1);
    const verdict = verdictOn(metrics);
    const capacity = capacityOf(metrics, verdict).value;
    return { ...metrics, ...verdict, capacity, nodes: Object.fromEntries(metrics.nodes) };
}"""


def zeroed(value):
    if isinstance(value, dict | list):
        return {key: zeroed(each) for key, each in value.items()} if isinstance(value, dict) else [*map(zeroed, value)]
    return 0 if type(value) in (int, float) else value


def grown(sample, seconds=5, *, took=1.5, node=(), actor=(), stats=(), **outcomes):
    """A later sample of `narrow`, in which back.remote and its actor have worked."""
    sample = copy.deepcopy(sample) | {"clock": sample["clock"] + seconds}
    sample["stats"] |= dict(stats)
    node, actor, requests = dict(node), dict(actor), sample["requests"]
    for counts, growth in [
        (sample["stats"]["nodes"]["back.remote"], node),
        (sample["stats"]["actors"]["back"], actor | {"seconds": node.get("seconds", 0)}),
        (requests["outcomes"], outcomes),
        (requests["latency"], {"seconds": outcomes.get("ok", 0) * took}),
    ]:
        counts.update({name: counts[name] + more for name, more in growth.items()})
    requests["latency"]["counts"][sum(took > each for each in requests["latency"]["bounds"])] += outcomes.get("ok", 0)
    return sample


def computing(calls, seconds):
    return {"node": {"calls": calls, "seconds": seconds}, "actor": {"busy_seconds": seconds}, "took": seconds / calls}


async def test_metrics_and_verdicts_follow_from_the_differences_of_the_last_seconds(page, show, http):
    await show("narrow")
    async with http.get("/graphs/narrow") as response:
        start = zeroed(await response.json())
    start["stats"]["waiting"] = []
    start["requests"]["latency"] = {"bounds": [0.03, 1, 2], "counts": [0] * 4, "seconds": 0}

    async def judge(*samples, keys=("kind", "capacity")):
        found = await page.evaluate(JUDGE, samples)
        return tuple(found[key] for key in keys)

    batches = grown(start, node={"calls": 100, "batches": 25, "seconds": 2.5}, actor={"busy_seconds": 2.5}, ok=100)
    requests, nodes = await judge(start, batches, keys=["requests", "nodes"])
    assert [requests["rate"], requests["latency"]["median"], requests["latency"]["p99"]] == [20, 1.5, 1.99]
    assert [nodes["back.remote"][each] for each in ("latency", "batchSize")] == pytest.approx([0.1, 4])
    running = grown(start, stats={"inflight": 1})
    windows = [await judge(running, grown(running, 10), grown(running, 15, ok=ok), keys=["seconds"]) for ok in (9, 10)]
    assert windows == [(15,), (5,)]

    half_busy = grown(start, **computing(100, 2.5), ok=100)
    assert await judge(start, half_busy) == ("easy", "≈ 40/s")
    assert await judge(start, grown(start)) == ("idle", "\N{EN DASH}")
    assert await judge(start, grown(start, actor={"busy_seconds": 5}), keys=["kind"]) == ("shared",)
    assert await judge(half_busy, grown(half_busy, 60, actor={"busy_seconds": 30})) == ("idle", "≈ 40/s")
    assert await judge(start, grown(start, overloaded=50), keys=["kind"]) == ("refusing",)
    one_down = copy.deepcopy(half_busy)
    one_down["stats"]["actors"]["back"]["pids"] = [1, None]
    assert await judge(start, one_down) == ("actor", "≈ 20/s")

    # Work for requests that get no answer counts, both meanwhile and afterwards.
    for outcome in ("disconnected", "timeout", "failed"):
        overload = grown(half_busy, **computing(200, 5), ok=10, **{outcome: 390})
        assert await judge(half_busy, overload) == ("actor", "≈ 40/s")
        assert await judge(half_busy, overload, grown(overload), grown(overload, 10)) == ("idle", "≈ 40/s")
    start_of_flow, half_busy_flow, overloaded_flow = (
        each | {"diagram": {"nodes": [], "arrows": []}} for each in (start, half_busy, overload)
    )
    assert await judge(half_busy_flow, overloaded_flow) == ("actor", "≈ 40/s")
    unknown = grown(start_of_flow, **computing(2000, 5), ok=10, disconnected=390)
    assert await judge(start_of_flow, unknown) == ("actor", "2 to 80/s")

    # Waiting that no busy share shows: in a node, in its batches, and outside the actors.
    quick = grown(start, node={"calls": 1, "seconds": 0.025}, ok=1, took=0.025)
    awaited = {"node": {"calls": 200, "seconds": 300}, "actor": {"busy_seconds": 0.8}, "ok": 200}
    assert await judge(start, grown(start, **awaited)) == ("awaiting", "≥ 40/s")
    assert await judge(quick, grown(quick, **awaited, stats={"queued": 9})) == ("queueing", "≈ 40/s")
    assert await judge(quick, grown(quick, **awaited), grown(grown(quick, **awaited), 6)) == ("idle", "≥ 40/s")
    awaited_batches = grown(
        start, node={"calls": 200, "batches": 50, "seconds": 5, "wait_seconds": 35}, ok=200, took=0.2
    )
    assert await judge(start, awaited_batches) == ("queueing", "≈ 40/s")
    in_a_flows_body = grown(start, **computing(200, 0.8) | {"took": 1.5}, ok=200)
    assert await judge(start, in_a_flows_body, keys=["title", "capacity"]) == (
        "Requests spend longest outside the actors.",
        "≥ 40/s",
    )

    old = {"request": 1, "seconds": 11, "node": "back.remote", "actor": "back", "waits_for": "its method to return"}

    async def is_stuck(before, seconds, **changes):
        later = grown(before, seconds, stats={"inflight": 1, "waiting": [old]}, **changes)
        return await judge(before, later, keys=["kind"]) == ("stuck",)

    assert await is_stuck(start, 10)
    assert await is_stuck(start, 10, node={"calls": 50}), "coroutines that pile up are no progress"
    assert not await is_stuck(start, 2), "it has not been watched for long enough"
    assert not await is_stuck(start, 10, node={"seconds": 1}), "a long stream moves"
    assert not await is_stuck(grown(start, **computing(2, 24), ok=2), 10), "its calls always take that long"
    start["stats"]["nodes"]["front.light"]["seconds"] = 1
    reading = grown(start, 10, stats={"waiting": [old, old | {"node": "front.light"}]})
    reading["stats"]["nodes"]["front.light"]["seconds"] = 2
    assert await judge(start, reading, keys=["kind"]) == ("idle",), "it waits for a stream that moves"


@pytest.mark.parametrize(("name", "calls", "arrows"), [("long", 32, 33), ("fan", 6, 12)])
async def test_no_node_covers_another(page, show, name, calls, arrows):
    await show(name)
    await expect(page.locator(".node")).to_have_count(calls)
    await expect(page.locator(".arrow")).to_have_count(arrows)
    boxes = await page.locator(".node, .terminal").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


async def test_an_actor_that_restarts_is_told_from_one_that_is_lost(page, journal):
    pair = Stage.options(name="pair", replicas=2, max_restarts=1).bind(str(journal.path))
    verdict, badge = page.locator("#verdict"), page.locator(".node .badge")
    async with serving(aiodag_server.create_app(chain(pair.light), launcher="local")) as (http, url):

        async def pids():
            return (await stats(http, "graph"))["actors"]["pair"]["pids"]

        await page.goto(url)
        journal.write("hold starts")
        first, second = await pids()
        os.kill(first, signal.SIGKILL)
        await expect(page.locator(".node")).to_contain_text("on pair \N{MULTIPLICATION SIGN}2 · 1 down")
        os.kill(second, signal.SIGKILL)
        await expect(badge).to_have_text("restarting")
        await expect(verdict).to_contain_text("Restarting. It is not ready until pair is back.")

        journal.write("start")
        await expect(page.locator("#actors")).to_contain_text("2 of 2")
        for pid in await pids():
            os.kill(pid, signal.SIGKILL)
        await expect(badge).to_have_text("lost")
        await expect(verdict).to_contain_text(re.compile("Lost.*pair"))


async def test_it_shows_the_version_and_the_wanted_and_ready_replicas(page, journal):
    def holding(name):
        return one_stage(Holder.bind(chain(Stage.options(name=name).bind(str(journal.path)).light)), "once")

    actors = page.locator("#actors")
    async with aiodag.compile(holding("old")) as dag, serving(aiodag_server.create_app(dag)) as (_, url):
        await page.goto(url)
        await expect(actors).to_contain_text("version 1")
        journal.write("hold starts")
        scaling = asyncio.create_task(dag.scale("old", 3))
        await expect(actors).to_contain_text("1 of 3")
        journal.write("start")
        await scaling
        await dag.update(holding("new"))
        await expect(actors).to_contain_text("version 2")
        await expect(page.locator(".inner .node")).to_contain_text("new.light")
        await dag.scale("new", 0)
        await expect(actors).to_contain_text("none until a request comes")
        assert await send(page, input="7") == "7"


async def test_it_works_without_metrics_and_says_when_the_server_stops(page, journal, tmp_path):
    with serve_command(f"{GRAPHS}:few", "--no-metrics", log=tmp_path / "log", cwd=ROOT) as (process, url):
        await page.goto(url)
        async with session_with(url) as http, load(http, "echo", 1, clients=1):
            await expect(page.locator("[data-metric=rate]")).to_have_text(re.compile("^[1-9]"))
        await expect(page.locator("#totals")).to_contain_text("not counted: --no-metrics")
        await expect(page.locator("[data-total=errors]")).to_be_hidden()
        await expect(page.locator("#offline")).to_be_hidden()

        await page.click("nav >> text=endless")
        await send(page, "2 items", journal=str(journal.path), pause="600")
        process.terminate()
        await expect(page.locator("#verdict")).to_contain_text(re.compile("Stopping.*1 request left"))
        await page.click("#stop")
        await expect(page.locator("#offline")).to_contain_text("The server has stopped")


async def test_the_api_page_works_behind_a_path_prefix_with_no_internet(page, server):
    url = server[1]

    async def strip_prefix(route):
        if not route.request.url.startswith(f"{url}/team/"):
            await route.abort()
        else:
            await route.fulfill(response=await route.fetch(url=route.request.url.replace("/team/", "/", 1)))

    await page.route("**/*", strip_prefix)
    try:
        await page.goto(f"{url}/team/docs")
        await page.locator('[data-path="/graphs/repeat"]').click()
        await page.get_by_role("button", name="Try it out").click()
        await page.get_by_role("button", name="Execute").click()
        await expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
        await expect(page.locator(".request-url pre")).to_have_text(f"{url}/team/graphs/repeat")
    finally:
        await page.unroute_all(behavior="wait")


async def test_the_manuals_websocket_example_works_in_a_browser(page):
    @aiodag.flow
    async def hear(audio: AsyncIterator[bytes], language: str):
        async for chunk in audio:
            yield f"{language}: {chunk.decode()}"

    script = re.search(r"```js\n(.*?)```", (ROOT / "docs/live-input.md").read_text(), re.DOTALL)[1]
    async with serving(aiodag_server.create_app({"hear": hear})) as (_, url):
        await page.goto(f"{url}/healthz")
        script = script.replace("127.0.0.1:8000", urlsplit(url).netloc)
        logged = await page.evaluate(
            f"() => new Promise((done) => {{ const lines = [], console = {{ log: (line) => lines.push(line) }};\n"
            f"{script}\nsocket.onclose = () => done(lines); }})"
        )
        await page.goto("about:blank")
    assert logged == re.findall(r'\{"\w+":.*?\}', script)
