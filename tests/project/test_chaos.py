import subprocess
import sys
from collections import Counter

import pytest

from chaos.report import Report
from chaos.traffic import GRAPHS
from tests.support import ROOT


def test_a_short_soak_gives_no_wrong_answer_and_no_hang(preload):
    preload("torch")
    command = [sys.executable, "-m", "chaos", "--kills=10", "--requests=5000", "--launchers=local", "--workers=2"]
    done = subprocess.run(command, cwd=ROOT / "loadtest", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| wrong answers | 0 |\n| hangs | 0 |" in done.stdout


@pytest.mark.parametrize(
    ("calm", "deadly", "last", "fault"),
    [
        ({}, {("streamed", "actor died"): 1}, {}, None),
        ({("streamed", "actor died"): 1}, {}, {}, "streamed: 1 actor died with no kill"),
        ({}, {("plain", "actor died"): 1}, {}, "plain: 1 actor died"),
        ({}, {("live", "wrong"): 1}, {}, "live: 1 wrong"),
        ({}, {("live", "connection lost"): 1}, {}, "live: 1 connection lost"),
        ({}, {}, {"MB": 110}, "MB: it grew from 100 to 100 and 110"),
        ({}, {}, {"descriptors": 25}, "descriptors: it grew from 20 to 20 and 25"),
    ],
)
def test_the_soak_knows_a_fault_from_a_loss_that_a_kill_explains(calm, deadly, last, fault):
    right, footprint = {(each, "right"): 1 for each in (*GRAPHS, "quick")}, {"MB": 100, "descriptors": 20}
    report = Report(Counter(calm), Counter(right | deadly), {}, [footprint, footprint, footprint | last])
    assert report.faults() == ([fault] if fault else [])
