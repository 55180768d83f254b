"""A shell in which the commands of a page are typed, one after another."""

import contextlib
import os
import re
import signal
import subprocess
import time

from tests.service.serving import START_PATIENCE
from tests.support import PATIENCE, blocking_until

_DONE = re.compile(r"<done (\d+)>\n")
_ONLY_IF_SLOW = (
    "Still starting after ",
    " s old, waits ",
    " more calls have not moved ",
    " waits for Ray: ",
    " has not answered yet: ",
    ", is still finishing ",
    " worker processes have been started on node",
)
_PROGRESS = re.compile(rf"^.*({'|'.join(_ONLY_IF_SLOW)}|worker\.py:\d+ -- ).*\n", re.MULTILINE)
"""These lines appear only on a machine that is slow, or come from Ray as it connects."""


def matches(shown, output):
    """`...` stands for any text, and a time such as `0.3 s` for any time."""
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    pattern = re.sub(r"\d+\\\.\d\\ s\b", r"[\\d.]+ s", pattern)
    return re.fullmatch(pattern, _PROGRESS.sub("", output).strip(), re.DOTALL) is not None


def _layout_of(report):
    """A report's figures differ from run to run, and so do the widths of its columns. A warning may follow it."""
    return re.sub(r"[\s─]+", " ", re.sub(r"\d[\d,]*(\.\d+)?", "N", report)).strip()


class Terminal:
    def __init__(self, folder, environment):
        self._screen, self._other_screen = folder / ".screen", folder / ".server"
        with self._screen.open("w") as screen:
            streams = {"stdin": subprocess.PIPE, "stdout": screen, "stderr": screen}
            self._shell = subprocess.Popen(["bash"], cwd=folder, env=environment, text=True, process_group=0, **streams)

    def run(self, command, shown):
        screen, start = self._screen, len(self._screen.read_text())
        if command.startswith("aiodag serve"):
            self._stop_servers()
            start = len(screen.read_text())
            if "&" not in command:  # The reader goes on in another terminal.
                screen, start, command = self._other_screen, 0, f"{command} > {self._other_screen} 2>&1 &"
                screen.write_text("")
        status = self._type(command)

        def output():
            return _DONE.sub("", screen.read_text()[start:])

        if command.startswith("aiodag-loadtest"):
            assert status == 0 and matches(_layout_of(shown) + "...", _layout_of(output())), f"$ {command}\n{output()}"
            return
        assert status == 0, f"$ {command}\n{output()}"
        if command.startswith("aiodag serve"):
            blocking_until(lambda: re.search("Ready after.*curl|rror", output(), re.DOTALL), START_PATIENCE)
            assert "Ready after" in output(), output()
        # A server in the background may answer a command later.
        deadline = time.monotonic() + PATIENCE * ("kill" in command or "curl" in command or "serve" in command)
        while not matches(shown, output()) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert matches(shown, output()), f"$ {command}\n{output()}"

    def _type(self, command):
        start = len(self._screen.read_text())
        self._shell.stdin.write(f'{{ {command}\n}} < /dev/null\necho "<done $?>"\n')
        self._shell.stdin.flush()
        blocking_until(lambda: _DONE.search(self._screen.read_text(), start), START_PATIENCE)
        return int(_DONE.search(self._screen.read_text(), start)[1])

    def _stop_servers(self):
        self._type("kill $(jobs -p) 2> /dev/null; wait")

    def close(self):
        try:
            self._stop_servers()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGKILL)
            self._shell.communicate()
