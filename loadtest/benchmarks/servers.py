"""Starts a contender's server on loopback, and stops it afterwards."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_START_SECONDS = 300
_NOTED_CHARACTERS = 4000


@contextlib.contextmanager
def server(
    arguments: Sequence[str],
    probe: str,
    environment: Mapping[str, str] | None = None,
    python: str | None = sys.executable,
    log_path: Path | None = None,
    must_exit_cleanly: bool = False,
) -> Iterator[tuple[str, int]]:
    """Runs `python -m ARGUMENTS`, and gives its URL and pid once a GET of `probe` succeeds.

    With no `python`, the first argument is the program.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    if python is None:
        command = [*arguments, "--host", "127.0.0.1", "--port", str(port)]
    else:
        command = [python, "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
    with log_path.open("a+") if log_path else tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(url + probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{arguments[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            try:
                yield url, process.pid
            except Exception as error:
                log.seek(0)
                error.add_note(f"the server's log ends with:\n{log.read()[-_NOTED_CHARACTERS:]}")
                raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if must_exit_cleanly and process.returncode:
            raise RuntimeError(f"{arguments[0]} answered SIGTERM with the status {process.returncode}")


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=30):
            return True
    except OSError:
        return False
