"""The graphs that take live input, files and images."""

import asyncio
import hashlib
import io
from collections.abc import AsyncIterator, Iterator

import pydantic
from PIL import Image

import aiodag
from tests.service.graphs import graph
from tests.support import Journal


class Reading(pydantic.BaseModel):
    value: int


@aiodag.actor
class Media:
    def upper(self, chunk: bytes, suffix: str = "") -> bytes:
        return chunk.upper() + suffix.encode()

    def double(self, reading: Reading) -> int:
        return 2 * reading.value

    async def measure(self, chunks: AsyncIterator[bytes], journal: str = "", waits: bool = False) -> int:
        log, size = journal and Journal(journal), 0
        try:
            if log:
                log.write("started")
            if waits:
                await log.sees("go")
            async for chunk in chunks:
                size += len(chunk)
                if log:
                    log.write(f"read {size}")
            return size
        except asyncio.CancelledError:
            if log:
                log.write("cancelled")
            raise

    def describe(self, file: bytes, note: str = "", count: int = 1, extras: list[bytes] | None = None):
        return {"file": digest(file), "note": note, "count": count, "extras": [digest(each) for each in extras or []]}

    def tag(self, tags: list[str], options=None):
        return [tags, options]

    def size(self, data: bytes | None = None):
        return None if data is None else len(data)

    def corner(self, image: Image.Image):
        return {"size": image.size, "is_red": image.convert("RGB").getpixel((0, 0))[0] > 200}

    def sizes(self, images: list[Image.Image]):
        return [each.size for each in images]

    def flip(self, image: Image.Image) -> Image.Image:
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    def same(self, data: bytes) -> bytes:
        return data

    def halves(self, data: bytes) -> Iterator[bytes]:
        yield from (data[: len(data) // 2], data[len(data) // 2 :])

    def note(self, prompt: str, journal: str) -> str:
        (log := Journal(journal)).write(prompt)
        log.block_until("go")
        return prompt


@aiodag.flow
async def shout(words: AsyncIterator[str], mark: str = "!") -> AsyncIterator[str]:
    async for word in words:
        yield word.upper() + mark


@aiodag.flow
async def urgency(prompt: str = "") -> str:
    return str(aiodag.priority.get())


@aiodag.flow
async def dubbed(audio: AsyncIterator[bytes], journal: str, poster: Image.Image | None = None) -> None:
    async for chunk in audio:
        Journal(journal).write(chunk.decode())


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def picture(kind="PNG", size=(40, 20), **options):
    """Its left half is red."""
    image, file = Image.new("RGB", size), io.BytesIO()
    image.paste("red", (0, 0, size[0] // 2, size[1]))
    image.save(file, kind, **options)
    return file.getvalue()


def all_graphs():
    media, graphs = Media.bind(), {"shout": shout, "dubbed": dubbed, "urgency": urgency}
    with aiodag.InputNode() as inp:
        graphs["upper"] = media.upper.bind(aiodag.streamed(inp.audio), inp.suffix)
    with aiodag.InputNode() as inp:
        graphs["double"] = media.double.bind(aiodag.streamed(inp.readings))
    with aiodag.InputNode() as inp:
        graphs["measure"] = media.measure.bind(aiodag.whole(aiodag.streamed(inp.audio)), inp.journal, inp.waits)
    with aiodag.InputNode() as inp:
        graphs["video"] = media.flip.bind(aiodag.streamed(inp.frames))
    return graphs | {
        "describe": graph(media.describe, "file", "note", "count", "extras"),
        "tag": graph(media.tag, "tags", "options"),
        "size": graph(media.size, "data"),
        "corner": graph(media.corner, "image"),
        "sizes": graph(media.sizes, "images"),
        "flip": graph(media.flip),
        "same": graph(media.same, "data"),
        "halves": graph(media.halves, "data"),
        "note": graph(media.note, "prompt", "journal"),
    }


served = all_graphs()
