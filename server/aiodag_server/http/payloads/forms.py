"""Splits a `multipart/form-data` body into its parts. A file's name is never kept."""

import re
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from aiodag_server.http.offloading import pause
from aiodag_server.http.problems import Problem

MOST_PARTS = 10_000
_PIECE_BYTES = 256 << 10
_FILE_NAME = re.compile(rb';\s*filename\*?\s*=\s*(""\s*(;|$))?', re.IGNORECASE)


class Part(NamedTuple):
    data: bytes
    is_file: bool
    is_json: bool = False
    """The part's own Content-Type names JSON."""


class _Collector:
    def __init__(self) -> None:
        self.parts: dict[str, list[Part]] = {}
        self.has_ended = False
        self._count = 0

    def on_part_begin(self) -> None:
        self._count += 1
        if self._count > MOST_PARTS:
            raise Problem(413, f"the form has more than {MOST_PARTS} parts")
        self._field = self._value = self._disposition = self._type = b""
        self._pieces: list[bytes] = []

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        elif self._field.lower() == b"content-type":
            self._type = self._value
        self._field = self._value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(data[start:end])

    def on_part_end(self) -> None:
        pause()
        if (name := parse_options_header(self._disposition)[1].get(b"name")) is None:
            raise Problem(400, f"part {self._count} of the form has no name in its Content-Disposition")
        data, file_name = b"".join(self._pieces), _FILE_NAME.search(self._disposition)
        # A browser sends this for a file control on which nothing was chosen.
        if not (file_name and file_name[1] and not data):
            part = Part(data, file_name is not None, b"json" in self._type.lower())
            self.parts.setdefault(name.decode(errors="replace"), []).append(part)

    def on_end(self) -> None:
        self.has_ended = True


def parts_of(body: bytes, content_type: bytes) -> dict[str, list[Part]]:
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise Problem(400, "the Content-Type of a form needs its boundary: let the HTTP client write that header")
    collector = _Collector()
    callbacks = {name: getattr(collector, name) for name in vars(_Collector) if name.startswith("on_")}
    try:
        parser = MultipartParser(boundary, callbacks)  # type: ignore[arg-type]
        for start in range(0, len(body), _PIECE_BYTES):
            parser.write(body[start : start + _PIECE_BYTES])
            pause()
    except FormParserError as error:
        raise Problem(400, f"the body cannot be read as a form: {error}") from None
    # A form with no parts is only its closing boundary.
    if not collector.has_ended and body.strip() != b"--%b--" % boundary:
        raise Problem(400, "the form is cut short: its closing boundary is missing")
    return collector.parts
