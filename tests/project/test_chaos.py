import subprocess
import sys

from tests.support import ROOT


def test_five_seconds_of_chaos_give_no_wrong_answer_and_no_hang(preload):
    preload("torch")
    command = [sys.executable, "-m", "chaos", "--seconds=5", "--updates=2", "--launchers=local"]
    done = subprocess.run(command, cwd=ROOT / "loadtest", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| wrong answers | 0 |\n| hangs | 0 |" in done.stdout
    assert "| of those, failed or wrong | 0 |" in done.stdout
