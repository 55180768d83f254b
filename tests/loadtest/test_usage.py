"""What users type and save: it is read as they meant it, or the message names it."""

import json
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from aiodag_loadtest.cli import app
from aiodag_loadtest.targets import make_target
from tests.support import ROOT


@pytest.fixture
def deaf_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/x"


def refusal(*arguments):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "500", "NO_COLOR": "1"})
    assert result.exit_code == 2, result.output
    return result.output


@pytest.mark.parametrize("url", ["localhost:8000/x", "ftp://127.0.0.1/", "http://", "http://127.0.0.1:port/"])
def test_a_bad_url(url):
    assert f"bad URL {url!r}" in refusal(url)


def test_a_server_that_is_not_there(deaf_url):
    assert f"cannot connect to {deaf_url}:" in refusal(deaf_url.replace("//", "//me:secret@") + "?key=secret")


@pytest.mark.parametrize(
    "flags",
    [
        "--rate=0",
        "--rate=nan",
        "--duration=inf",
        "--warmup=-1",
        "--disconnect=10",
        "--attainment=99",
        "--max-latency-ms=1s",
        "--processes=0",
        "--arrivals=bursts",
        "--shape=1,x",
        "--body={text:1}",
        "--body=NaN",
        "--header=secret",
        "--method=G/T",
        "--inputs=missing.jsonl",
        "--scenario=missing.toml",
        "--json=missing/report.json",
        "--html=.",
        "--sweep",
        "--max-rate=5",
        "--concurrency=2 --rate=5",
        "--shape=1,2 --concurrency=2",
    ],
)
def test_a_bad_flag(deaf_url, flags):
    message = refusal(deaf_url, *flags.split())
    assert flags.partition("=")[0] in message
    assert "secret" not in message


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--inputs", b'{}\r\n\r\n{"a": 1,}\r\n', "line 3 is not JSON"),
        ("--inputs", b"[\n{},\n{}\n]\n", "line 1 is not JSON"),
        ("--inputs", '{}\n"café"\n'.encode("cp1252"), "line 2 is not UTF-8"),
        ("--inputs", "{}\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("--inputs", b"\n \n", "is empty"),
        ("--scenario", b"durration = 5", "did you mean `duration`"),
        ("--scenario", b"rate = 5\nduration = 5s\n", "line 2"),
        ("--scenario", b"rate = [1]", "--rate"),
        ("--scenario", b"rate = 1\nconcurrency = 1", "not both"),
    ],
)
def test_a_bad_file(deaf_url, tmp_path, flag, content, message):
    (tmp_path / "file").write_bytes(content)
    assert message in refusal(deaf_url, flag, str(tmp_path / "file"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_inputs_as_editors_save_them(deaf_url, tmp_path, newline):
    path = tmp_path / "inputs.jsonl"
    path.write_text('{"a": "é\u2028"}\n\n \t\n  {"a": 2, "b": 0} ', encoding="utf-8-sig", newline=newline)

    def bodies(shared):
        return [json.loads(each) for each in make_target(deaf_url, "POST", [], None, shared, path, None).bodies]

    assert bodies(None) == [{"a": "é\u2028"}, {"a": 2, "b": 0}]
    assert bodies('{"b": 1}') == [{"a": "é\u2028", "b": 1}, {"a": 2, "b": 1}]


async def test_flags_win_over_a_scenario(server, loadtest, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('rate = 9\nduration = 600\nbody = {status = 503}\nheader = ["X-A: b"]\nquiet = true')
    done = await loadtest(server.url, scenario=path, concurrency=1, duration=0.5)
    assert (done.report["load"]["rate"], server.headers[0]["X-A"], done.stderr) == (None, "b", "")
    assert (done.status, list(done.report["failures"])) == (1, ["http_503"])


def test_it_stands_alone():
    code = "import sys, aiodag_loadtest.cli, aiodag_loadtest.page, aiodag_loadtest.terminal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "loadtest", text=True).split()
    assert not {"torch", "ray", "numpy", "aiodag", "aiodag_server"} & set(loaded)
