"""Makes the bodies that carry the files of `--file`."""

import json
import mimetypes
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from aiodag_loadtest.plan import UsageError

_MOST_BYTES = 1 << 30
"""Every body is made before the run, and each line of `--inputs` makes one with all the files."""


def split_file_flag(text: str) -> tuple[str, Path]:
    """The name is empty for a raw body. An @ before the path, as curl has it, is allowed."""
    named = re.fullmatch(r"([\w-]+)=@?(.*)", text, re.DOTALL)
    return (named[1], Path(named[2]).expanduser()) if named else ("", Path(text).expanduser())


def with_files(flags: Sequence[str], bodies: list[bytes | None], has_fields: bool) -> tuple[list[bytes | None], str]:
    """Gives the bodies and their media type. In a form, the fields of each JSON body go beside the files."""
    files = [split_file_flag(each) for each in flags]
    if not any(name for name, _ in files):
        if has_fields:
            raise UsageError("a --file without a name is the whole body: write --file NAME=PATH to add --body's fields")
        types = {_type_of(path) for _, path in files}
        return [_read(path) for _, path in files], types.pop() if len(types) == 1 else "application/octet-stream"
    if not all(name for name, _ in files):
        raise UsageError("give every --file a name, for a form, or none of them, for raw bodies that are sent in turn")
    boundary = uuid.uuid4().hex
    shared = b"".join(_part(boundary, name, _read(path), path) for name, path in files)
    if len(shared) * len(bodies) > _MOST_BYTES:
        raise UsageError(f"{len(bodies)} bodies with these files would take more than {_MOST_BYTES} bytes")
    end = f"--{boundary}--\r\n".encode()
    return [_fields(boundary, each) + shared + end for each in bodies], f"multipart/form-data; boundary={boundary}"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"--file {path}: {error.strerror}") from None


def _type_of(path: Path) -> str:
    """Plain text would be taken for JSON."""
    guessed = mimetypes.guess_type(path)[0]
    return guessed if guessed and guessed != "text/plain" else "application/octet-stream"


def _fields(boundary: str, body: bytes | None) -> bytes:
    if not isinstance(fields := json.loads(body or b"{}"), dict):
        raise UsageError("with --file, each body must be a JSON object: its fields become parts of the form")
    texts = {
        name: each if isinstance(each, str) else json.dumps(each) for name, each in fields.items() if each is not None
    }
    return b"".join(_part(boundary, name, text.encode(errors="surrogatepass")) for name, text in texts.items())


def _part(boundary: str, name: str, content: bytes, path: Path | None = None) -> bytes:
    name = re.sub(r'["\r\n]', lambda found: quote(found[0]), name)
    head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
    if path is not None:
        head += f'; filename="{quote(path.name, errors="surrogateescape")}"\r\nContent-Type: {_type_of(path)}'
    return f"{head}\r\n\r\n".encode() + content + b"\r\n"
