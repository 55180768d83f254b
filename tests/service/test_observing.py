"""/metrics, timelines, logs and traces, from the outside."""

import json
import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

import aiodag_server
from tests.service import observed
from tests.service.serving import WAYS, app_of, serve_command, serving, session_with, status
from tests.support import ROOT, until

TRACE, CLIENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def post(http, path, prompt, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    async with http.post(path, json={"prompt": prompt}, headers=headers) as response:
        await response.read()
        return response


async def scrape(http):
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.mark.parametrize("way", WAYS)
async def test_metrics_count_every_protocol_by_outcome_and_take_no_label_from_a_request(way):
    async with serving(app_of(way, observed.graphs, launcher="local")) as (http, _):
        series = (await scrape(http)).keys()
        for graph, prompt in [("talk", "hi"), ("talk", "bad"), ("talk", 3), ("spell", "hi"), ("spell", "hi!")]:
            await post(http, f"/graphs/{graph}", prompt)
        await post(http, "/graphs/stranger", "hi")
        assert (
            await status(http.post("/v1/completions", json={"model": "spell", "prompt": "x", "stream": False})) == 200
        )
        assert await status(http.post("/v2/models/talk/generate", json={"text_input": "x"})) == 200
        expected = {
            ("aiodag_requests_total", "talk", "ok"): 2,
            ("aiodag_requests_total", "talk", "failed"): 1,
            ("aiodag_requests_total", "talk", "invalid"): 1,
            ("aiodag_requests_total", "spell", "ok"): 2,
            ("aiodag_requests_total", "spell", "failed"): 1,
            ("aiodag_request_duration_seconds_bucket", "talk", "+Inf"): 2,
            ("aiodag_first_item_seconds_count", "spell"): 2,
            ("aiodag_node_calls_total", "talk", "left.talk"): 3,
            ("aiodag_node_batches_total", "talk", "right.check"): 3,
            ("aiodag_node_errors_total", "spell", "right.spell"): 1,
            ("aiodag_actor_replicas_up", "left", "talk"): 1,
            ("aiodag_graph_ready", "talk"): 1,
        }

        async def has_all():
            return expected.items() <= (await scrape(http)).items()

        await until(has_all)
        figures = await scrape(http)
        assert figures.keys() == series
        assert figures["aiodag_edge_bytes_total", "talk", "right", "left.talk", "shm"] > 0


async def test_metrics_can_be_turned_off_and_a_timeline_is_served():
    async with serving(aiodag_server.create_app(observed.graphs, launcher="local", metrics=False)) as (http, _):
        assert await status(http.get("/metrics")) == 404
        assert (await post(http, "/graphs/spell", "hi")).status == 200
        async with http.get("/graphs/talk/timeline?seconds=0.05") as response:
            events = (await response.json())["traceEvents"]
        assert [each["args"]["name"] for each in events if each["name"] == "process_name"] == ["left", "right"]
        for seconds in ("0", "61", "soon", "NaN"):
            async with http.get(f"/graphs/talk/timeline?seconds={seconds}") as response:
                assert (response.status, (await response.json())["detail"][:8]) == (422, "seconds:")


async def test_plain_logs_name_the_actor_and_the_request(tmp_path):
    with serve_command("tests.service.observed:graphs", log=(log := tmp_path / "log"), cwd=ROOT) as (_, url):
        async with session_with(url) as http:
            assert (await post(http, "/graphs/talk", "a\nforged", x_request_id="r1")).headers["x-request-id"] == "r1"
            assert (await post(http, "/graphs/spell", "a!", x_request_id="r2")).headers["x-request-id"] == "r2"
            await post(http, "/graphs/talk", "nameless")
    lines = log.read_text().splitlines()
    assert {"[left] [r1] heard a", "[left] [r1] forged", "    forged", "[left] heard nameless"} <= set(lines)
    assert any(line.startswith("[left] [r1] ") and line.endswith("WARNING talker: about a") for line in lines)
    assert any(line.startswith("[r2] ") and "request r2 to '/graphs/spell' failed" in line for line in lines)


@pytest.mark.slow
async def test_json_logs_and_a_trace_that_continues_the_callers(tmp_path):
    log, spans = tmp_path / "log", tmp_path / "spans"
    options = {"log": log, "cwd": ROOT, "env": os.environ | {"SPANS": str(spans)}}
    with serve_command("tests.service.observed:graphs", "--log-format=json", **options) as (_, url):
        async with session_with(url) as http:
            await post(http, "/graphs/talk", "bad", traceparent=f"00-{TRACE}-{CLIENT}-01", x_request_id="r1")
            await post(http, "/graphs/spell", "hi", traceparent=f"00-{TRACE}-{CLIENT}-01")
            await post(http, "/graphs/spell", "unsampled", traceparent=f"00-{TRACE}-{CLIENT}-00")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    named = [(each.get("actor"), each["logger"], each["level"]) for each in records if each.get("request_id") == "r1"]
    assert named == [("left", "stdout", "INFO"), ("left", "talker", "WARNING"), (None, "aiodag.server", "ERROR")]

    spans = [json.loads(line) for line in spans.read_text().splitlines()]
    assert {each["context"]["trace_id"] for each in spans} == {f"0x{TRACE}"}
    parents = {each["context"]["span_id"]: each["parent_id"] for each in spans}
    nodes = [each for each in spans if "aiodag.actor" in each["attributes"]]
    assert sorted((each["name"], each["status"]["status_code"]) for each in nodes) == [
        ("left.talk", "UNSET"),
        ("left.talk", "UNSET"),
        ("right.check", "ERROR"),
        ("right.spell", "UNSET"),
    ]
    for node in nodes:
        ancestor = node["parent_id"]
        while ancestor in parents:
            ancestor = parents[ancestor]
        assert ancestor == f"0x{CLIENT}" != node["parent_id"]
    assert "POST /graphs/talk" in {each["name"] for each in spans}
