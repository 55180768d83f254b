"""A pipeline whose actors note in a journal when they are stopped."""

import os

import aiodag
from tests.service.graphs import Worker, graph
from tests.support import Journal


@aiodag.actor
class Stage(Worker):
    def __init__(self, journal):
        self.journal = Journal(journal)

    async def __aenter__(self):
        if "hold starts" in self.journal.entries:
            await self.journal.sees("go")
        return self

    async def __aexit__(self, *_):
        self.journal.write("stopped")

    async def first(self, text: str):
        return f"{text} {await self.wait(self.journal.path)}"

    def note(self, value):
        self.journal.write(f"passed {value}")
        return value

    async def two(self):
        yield "before"
        await self.journal.sees("go")
        yield "after"

    def block(self, data: bytes):
        self.journal.write("blocked")
        self.journal.block_until("never")


# Ray's workers import this module too, without the server's environment.
a, b, c = (Stage.options(name=name).bind(os.environ.get("JOURNAL")) for name in "abc")
with aiodag.InputNode() as inp:
    pipeline = c.note.bind(b.note.bind(a.first.bind(inp)))
with aiodag.InputNode():
    stream = c.note.bind(b.two.bind())

served = {"pipeline": pipeline, "stream": stream, "block": graph(a.block), "repeat": graph(c.repeat, "text", "times")}
