"""Labels what an actor prints and logs. It is written at once, by the actor, so a crash loses none of it."""

import logging
import re
import sys
import threading
from typing import Any, TextIO

from aiodag import logs

_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MOST_PENDING = 1 << 16


def label_output(actor: str, log_format: str, log_level: str) -> None:
    logging.lastResort = handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logs.Formatter(log_format, actor))
    # The root logger is set up only on request, because that turns the user's own `basicConfig` into a no-op.
    if (log_format, log_level) != ("plain", "WARNING"):
        logging.basicConfig(handlers=[handler], level=log_level, force=True)
    sys.stdout = _Labelled(sys.stdout, "stdout", actor, log_format)
    sys.stderr = _Labelled(sys.stderr, "stderr", actor, log_format)


class _Labelled:
    """Writes whole lines where it can, so that two actors' do not mix."""

    def __init__(self, file: TextIO, name: str, actor: str, log_format: str) -> None:
        self._file = file
        self._name = name
        self._actor = actor
        self._is_json = log_format == "json"
        self._lock = threading.RLock()
        self._pending: list[str] = []
        self._pending_length = 0
        self._is_mid_line = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> int:
        lines, newline, rest = str.rpartition(text, "\n")
        with self._lock:
            if newline:
                self._pending += (lines, newline)
                self.flush()
            self._pending.append(rest)
            self._pending_length += len(rest) + 1
            if self._pending_length > _MOST_PENDING:  # A line that never ends, such as a row of dots.
                self.flush()
        return len(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._lock:
            pending, self._pending, self._pending_length = "".join(self._pending), [], 0
            self._file.write("".join(map(self._labelled, _LINES.findall(pending))))
            self._file.flush()

    def _labelled(self, line: str) -> str:
        if self._is_json:
            message = line.rstrip("\r\n")
            return message and logs.json_line(message, self._actor, level="INFO", logger=self._name) + "\n"
        was_mid_line, self._is_mid_line = self._is_mid_line, line[-1] not in "\r\n"
        return line if was_mid_line else logs.label(self._actor) + line
