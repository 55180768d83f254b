"""Inflates request bodies that have a Content-Encoding."""

import asyncio
import zlib
from collections.abc import Callable

from aiodag_server.http.problems import Problem

_CODINGS = (b"gzip", b"x-gzip", b"deflate")
_EITHER_HEADER = zlib.MAX_WBITS | 32
_GZIP_MAGIC = b"\x1f\x8b"
_INPUT_BYTES = 16 << 10
_OUTPUT_BYTES = 256 << 10
_MOST_MEMBERS = 1 << 14


def is_used(header: bytes) -> bool:
    codings = [name for each in header.lower().split(b",") if (name := each.strip()) not in (b"", b"identity")]
    if codings and (len(codings) > 1 or codings[0] not in _CODINGS):
        detail = f"a body with Content-Encoding {header.decode('latin-1')!r} cannot be read: use gzip or deflate"
        raise Problem(415, detail, headers=[(b"accept-encoding", b"gzip, deflate")])
    return bool(codings)


async def inflate(body: bytes, count: Callable[[int], None]) -> bytes:
    """Inflate a body in steps. After each step, `count` is told the size so far and other requests get their turn."""
    chunks, size, taken = [], 0, 0
    try:
        for _ in range(_MOST_MEMBERS):  # Parallel compressors write several, one after another.
            inflater = zlib.decompressobj(_EITHER_HEADER)
            while not inflater.eof:
                if not (data := inflater.unconsumed_tail):
                    data = body[taken : taken + _INPUT_BYTES]
                    taken += len(data)
                chunks.append(inflater.decompress(data, _OUTPUT_BYTES))
                if not (data or chunks[-1]):
                    break
                size += len(chunks[-1])
                count(size)
                await asyncio.sleep(0)
            taken -= len(inflater.unused_data)
            if not body.startswith(_GZIP_MAGIC, taken):
                break
    except zlib.error as error:
        raise Problem(400, f"the body is not the gzip or deflate that its Content-Encoding says: {error}") from None
    if not inflater.eof or taken < len(body):
        raise Problem(400, "the compressed body is cut short, or goes on after its end")
    return b"".join(chunks)
