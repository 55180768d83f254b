"""Whole runs against a server whose delays are known. A busy machine only adds time, so bounds are lower ones."""

import asyncio
import os
import re
import signal

import psutil

from tests.support import is_running, until

END = "event: end\ndata: null\n\n"


async def test_percentiles_of_several_processes_are_those_of_all_requests(server, loadtest):
    # Inputs go round the processes, so one of the two gets every slow request.
    inputs = [{"delay": 1.0}, *[{"delay": 0.02}] * 3]
    done = await loadtest(server.url, inputs=inputs, rate=80, duration=0.5, processes=2, max_latency_ms=999)
    report, latency = done.report, done.report["latency_ms"]
    assert (report["format_version"], report["requests"], report["succeeded"], len(server.bodies)) == (1, 40, 40, 40)
    assert server.bodies.count({"delay": 1.0}) == 10
    assert 19 <= latency["p50"] < 990 <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert report["offered_per_s"] == 80
    assert 0 < report["goodput_per_s"] < report["throughput_per_s"] < 40  # The last reply came after 1.4 s.
    assert report["objectives"]["over_limit"]["latency"] == 40 - report["good"] >= 10
    assert (done.status, report["objectives"]["met"]) == (1, False)
    assert "MISSED" in done.stdout


async def test_a_stalled_server_is_still_sent_every_request(server, loadtest):
    done = await loadtest(server.url, body={"gather": 200}, rate=200, duration=1, timeout=30)
    assert (done.status, done.report["succeeded"], server.most_open) == (0, 200, 200)
    assert done.report["latency_ms"]["p50"] >= 450
    assert done.report["latency_ms"]["max"] >= 990
    assert max(point["in_flight"] for point in done.report["timeline"]) > 0


async def test_its_own_stall_counts_as_latency_and_is_reported(server, loadtest):
    async with loadtest.started(server.url, rate=100, duration=1) as (process, finish):
        await until(lambda: server.bodies)
        (generator,) = psutil.Process(process.pid).children()
        generator.suspend()
        await asyncio.sleep(1)  # The stall itself.
        generator.resume()
        done = await finish()
    assert done.report["succeeded"] == 100
    assert done.report["latency_ms"]["max"] >= done.report["lag_ms"]["max"] >= 900
    assert done.report["generator"]["fell_behind"]
    assert "fell behind" in done.stdout


async def test_a_closed_loop_keeps_its_concurrency(server, loadtest):
    done = await loadtest(server.url, body={"gather": 5, "delay": 0.05}, concurrency=5, processes=2, duration=0.7)
    assert server.most_open == 5
    assert 5 <= done.report["succeeded"] == len(server.bodies) <= 5 * 15
    assert done.report["latency_ms"]["p50"] >= 49


async def test_a_warm_up_is_sent_but_not_measured(server, loadtest):
    done = await loadtest(server.url, inputs=[{"status": 500}] * 2 + [{}] * 2, rate=5, warmup=0.4, duration=0.4)
    assert len(server.bodies) == 4
    assert (done.report["requests"], done.report["succeeded"], done.report["failures"]) == (2, 2, {})


async def test_a_streams_times(server, loadtest):
    role = 'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
    word = 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    body = {"steps": [role, ": hello\n\n", 0.2, word, 0.4, word, 0.4, word, "data: [DONE]\n\n"]}
    done = await loadtest(server.url, body=body, rate=40, duration=0.1, max_gap_ms=50, max_tpot_ms=9999)
    report = done.report
    assert (report["items"], report["gap_ms"]["count"]) == (12, 8)
    assert 199 <= report["ttft_ms"]["p50"] < report["latency_ms"]["p50"]
    assert report["gap_ms"]["max"] >= 200
    assert abs(report["tpot_ms"]["mean"] - (report["latency_ms"]["mean"] - report["ttft_ms"]["mean"]) / 2) < 0.01
    assert (done.status, report["objectives"]["over_limit"]) == (1, {"gap": 4, "tpot": 0})


async def test_failures_by_kind_in_reports_that_hold_no_secret_or_markup(server, loadtest, tmp_path):
    inputs = [
        {"delay": 0.05},
        {"status": 429},
        {"status": 429},
        {"status": 401, "text": "<script>[/bold]\x1b[2J key-one key-two key-three"},
        {"delay": 600},
        {"steps": ["data: 1\n\n", None]},
        {"steps": ["data: 1\n\n", "event: error\ndata: no\n\n"]},
    ]
    page = tmp_path / "report.html"
    flags = {"api_key": "key-one", "header": "X-Token: key-two", "html": page, "timeout": 2}
    done = await loadtest(f"{server.url}?token=key-three", inputs=inputs, rate=70, duration=0.1, **flags)
    report, html = done.report, page.read_text()
    assert report["failures"] == {"http_429": 2, "http_401": 1, "timeout": 1, "cut_short": 1, "stream_error": 1}
    assert (done.status, report["latency_ms"]["count"], report["failed_latency_ms"]["count"]) == (0, 1, 6)
    assert "Warning: 6 of 7 requests failed, 2 as http_429." in done.stdout
    assert '<p class="warning">1 of 7 requests succeeded.' in html
    assert (server.headers[0]["Authorization"], server.headers[0]["X-Token"]) == ("Bearer key-one", "key-two")
    assert not re.search("key-(one|two|three)|\x1b", f"{report} {html} {done.stdout} {done.stderr}")
    assert "&lt;script&gt;[/bold]" in html and "<script" not in html
    assert "<polyline" in html and not re.search(r"src=|href=|url\(|@import", html)


async def test_a_share_of_clients_hang_up(server, loadtest):
    body = {"steps": ["data: 1\n\n", 1, END]}
    done = await loadtest(server.url, body=body, rate=400, duration=0.2, disconnect=0.25, disconnect_after=30)
    report = done.report
    assert 10 <= report["disconnected"] == server.abandoned <= 30
    assert (report["succeeded"], report["failed"]) == (80 - report["disconnected"], 0)


async def test_clients_also_hang_up_on_a_server_that_says_nothing(server, loadtest):
    done = await loadtest(server.url, body={"delay": 600}, rate=30, duration=0.1, disconnect=1)
    assert (done.status, done.report["disconnected"], done.report["latency_ms"]["p50"]) == (0, 3, None)
    await until(lambda: server.open == 0)


async def test_a_sweep_brackets_the_capacity(server, loadtest, tmp_path):
    # Ten a second. In 0.1 s, a rate of 40 leaves a request waiting 0.325 s; one of 80, 0.71 s; one of 160, 1.5 s.
    flags = {"rate": 40, "duration": 0.1, "max_latency_ms": 1200, "sweep_steps": 4, "html": tmp_path / "sweep.html"}
    done = await loadtest(server.url, "--sweep", body={"delay": 0.1, "serial": True}, **flags)
    found = done.report["sweep"]
    assert done.status == 0
    assert 40 <= found["best_rate"] == done.report["load"]["rate"] < found["lowest_missed_rate"] <= 160
    assert "Latency by rate" in flags["html"].read_text()
    assert '<p class="passed">' in flags["html"].read_text()


async def test_ctrl_c_gives_a_partial_report_and_progress_is_live(server, loadtest):
    inputs, terminal = [{}, {"delay": 600}], {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    async with loadtest.started(server.url, inputs=inputs, rate=50, duration=600, environment=terminal) as started:
        process, finish = started
        await asyncio.wait_for(process.stderr.readuntil(b"/600 s"), 60)
        await until(lambda: len(server.bodies) >= 10)
        os.killpg(process.pid, signal.SIGINT)
        done = await finish()
    assert (done.status, done.report["interrupted"]) == (130, True)
    assert done.report["succeeded"] > 0 and done.report["unfinished"] >= 5
    assert done.report["offered_per_s"] > 5  # Over the time that it ran.
    assert "partial" in done.stdout


async def test_a_generator_that_dies_ends_the_run(server, loadtest):
    async with loadtest.started(server.url, duration=600, processes=2) as (process, finish):
        await until(lambda: server.bodies)
        psutil.Process(process.pid).children()[0].kill()
        done = await finish()
    assert (done.status, done.report["interrupted"]) == (3, True)


async def test_the_load_stops_when_the_command_is_killed(server, loadtest):
    async with loadtest.started(server.url, duration=600, processes=2) as (process, finish):
        await until(lambda: server.bodies)
        generators = psutil.Process(process.pid).children()
        process.kill()
        await finish()
    assert len(generators) == 2
    await until(lambda: not any(is_running(each.pid) for each in generators))
