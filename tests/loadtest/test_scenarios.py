"""The ready scenarios, shortened, and every stream format, against `aiodag serve`."""

import asyncio

from tests.service.serving import serve_command
from tests.support import ROOT

SCENARIOS = ROOT / "loadtest" / "scenarios"
# Their time limits suit a quiet machine.
PATIENT = {"max_latency_ms": 30_000, "max_ttft_ms": 30_000, "max_tpot_ms": 30_000}


async def test_against_aiodag_serve(loadtest, tmp_path):
    with serve_command("tests.loadtest.graphs:served", log=tmp_path / "log", cwd=ROOT) as (_, url):

        async def scenario(name, route="/graphs/echo", **flags):
            done = await loadtest(url + route, scenario=SCENARIOS / f"{name}.toml", duration=0.6, **PATIENT, **flags)
            assert (done.status, done.report["objectives"]["met"], done.report["failures"]) == (0, True, {})
            return done.report

        async def stream(accept):
            inputs, flags = [{"fail": False}, {"fail": True}], {"rate": 40, "duration": 0.1}
            report = (await loadtest(f"{url}/graphs/count", inputs=inputs, header=f"Accept: {accept}", **flags)).report
            assert (report["succeeded"], report["items"], report["failures"]) == (2, 6, {"stream_error": 2}), accept

        async def files(succeeded, **flags):
            report = (await loadtest(f"{url}/graphs/upload", rate=40, duration=0.1, **flags)).report
            assert (report["succeeded"], sum(report["failures"].values())) == (succeeded, 4 - succeeded), flags

        (tmp_path / "a b.wav").write_bytes(b"{\r\n")
        (tmp_path / "upload.toml").write_text('file = "file=a b.wav"\npriority = -2')
        await asyncio.gather(
            files(4, file=tmp_path / "a b.wav", priority=-2),
            files(2, scenario=tmp_path / "upload.toml", inputs=[{"size": 3}, {"size": 4}]),
        )
        smoke, steady, spike, soak, chat = await asyncio.gather(
            scenario("smoke"),
            scenario("steady", warmup=0.1),
            scenario("spike"),
            scenario("soak", warmup=0.1, rate=200),
            scenario("chat", "/v1/chat/completions", warmup=0, rate=40, body={"model": "chat"}),
        )
        await asyncio.gather(*map(stream, ["text/event-stream", "application/jsonl", "application/msgpack"]))

    assert len(list(SCENARIOS.glob("*.toml"))) == 5
    assert smoke["succeeded"] == 3
    assert 40 <= steady["succeeded"] <= 80
    assert spike["succeeded"] > 50  # Thirty without the spike.
    assert soak["disconnected"] > 0
    assert chat["items"] == 3 * chat["succeeded"] == 3 * chat["ttft_ms"]["count"] > 0
