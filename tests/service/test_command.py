"""The `aiodag` command."""

import os
import re
import socket
import subprocess

import pytest

from tests.service.serving import run_command, serve_command
from tests.support import ROOT

TARGET = "tests.service.graphs:served"


@pytest.mark.slow
def test_serve_prints_a_curl_line_that_works_and_call_reaches_its_graphs(tmp_path):
    log = tmp_path / "log"
    environment = os.environ | {"AIODAG_MAX_BODY_BYTES": "100"}
    with serve_command(TARGET, "--kv-cache-tokens=64", log=log, cwd=ROOT, env=environment) as (_, url):
        assert re.findall(r"warning: (\S+) is ignored", log.read_text()) == ["--kv-cache-tokens"]
        line = next(each for each in log.read_text().splitlines() if "/graphs/repeat" in each)
        assert subprocess.run(line, shell=True, capture_output=True).stdout == b'"Once upon a timeOnce upon a time"'
        assert run_command("call", "repeat", "text=12", "times=2", "--url", url).stdout == '"1212"\n'
        assert run_command("call", f"{url}/graphs/items", '{"items": ["a", "b"]}').stdout == "ab\n"
        refused = run_command("call", f"{url}/graphs/echo", "x" * 200)
        assert (refused.returncode, refused.stderr) == (1, "error: the body is larger than the limit of 100 bytes\n")
        assert run_command("call", f"{url}/graphs/fail", "\nFORGED \x1b[2J").returncode == 1
    assert "\n    FORGED \\x1b[2J" in log.read_text()


def test_plan_draws_a_file_target():
    target = f"{ROOT}/tests/service/graphs.py:repeat"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert "%1 = Worker.repeat(inp.text, inp.times)" in run_command("plan", target, env=environment).stdout
    assert run_command("plan", target, "--mermaid", env=environment).stdout.startswith("flowchart LR")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --port=0", "give a TARGET"),
        ("plan app.py", "module:name or file.py:name"),
        ("plan absent.py:graph", "there is no file absent.py"),
        ("plan absent.inner:graph", "there is no module 'absent.inner'"),
        ("plan json:absent", "json has nothing named 'absent'"),
        ("plan json:loads", "loads needs --set s=..."),
        ("plan json:JSONDecoder", "expected a graph or a flow, not type"),
        (f"serve {TARGET} --timeout=0", "timeout must be"),
        (f"serve {TARGET} --api-key=", "not empty"),
        (f"serve {TARGET} --tls-cert=absent.pem", "cannot read --tls-cert absent.pem"),
        (f"serve {TARGET} --port=TAKEN", "cannot listen on 127.0.0.1"),
        ("call echo --url=127.0.0.1:TAKEN", "no aiodag server answers"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, message):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        done = run_command(*arguments.replace("TAKEN", str(taken.getsockname()[1])).split(), cwd=ROOT)
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
