"""The graphs that the service's tests serve."""

import asyncio
import dataclasses
import os
from collections.abc import Iterator
from typing import Annotated

import numpy
import numpy.typing
import pydantic

import aiodag
from tests.support import Journal


class Document(pydantic.BaseModel):
    title: str
    scan: bytes = b""
    parts: list["Document"] = []


@dataclasses.dataclass
class Summary:
    title: str
    size: int


@aiodag.actor
class Worker:
    def echo(self, value):
        return value

    def repeat(self, text: str, times: Annotated[int, pydantic.Field(ge=0)] = 2) -> str:
        return text * times

    def summarize(self, document: Document) -> Summary:
        return Summary(document.title, len(document.scan))

    def double(self, array: numpy.typing.NDArray[numpy.int16]):
        return {"dtype": str(array.dtype), "doubled": array * 2}

    def cut(self, data: bytes, size: int = 2, fail: bool = False) -> Iterator[bytes]:
        yield from (data[at : at + size] for at in range(0, len(data), size))
        if fail:
            raise RuntimeError("secret")

    def items(self, items: list, fail: bool = False):
        yield from items
        if fail:
            raise RuntimeError("secret")

    def fail(self, how: str):
        if how == "die":
            os._exit(1)
        if how == "unencodable":
            return object()
        kinds = {"input": aiodag.InvalidInputError, "timeout": TimeoutError}
        kinds |= {"overloaded": aiodag.OverloadedError, "closed": aiodag.ClosedError}
        raise kinds.get(how, RuntimeError)(f"secret {how}")

    async def wait(self, journal: str):
        log = Journal(journal)
        try:
            log.write("started")
            await log.sees("go")
            return "went"
        finally:
            log.write("ended")

    async def hold(self, data: bytes, journal: str) -> int:
        await self.wait(journal)
        return len(data)

    async def endless(self, journal: str, pause: float = 0):
        try:
            yield "first"
            while True:
                yield "x" * 1000
                await asyncio.sleep(pause)
        finally:
            Journal(journal).write("closed")


def graph(method, *names):
    with aiodag.InputNode() as inp:
        return method.bind(*([inp[name] for name in names] or [inp]))


def holding(worker):
    """It takes a raw body, and keeps it until the journal that the query names says go."""

    @aiodag.flow(hold=graph(worker.hold, "data", "journal"))
    async def hold(hold, data: bytes, journal: str = "") -> int:
        return await hold.execute(data=data, journal=journal) if journal else len(data)

    return hold


@aiodag.flow
async def shout(prompt: str) -> str:
    return prompt.upper()


def all_graphs():
    worker = Worker.bind()
    return {
        "echo": graph(worker.echo),
        "repeat": graph(worker.repeat, "text", "times"),
        "positional": graph(worker.repeat, 0, 1),
        "summarize": graph(worker.summarize),
        "double": graph(worker.double, "array"),
        "cut": graph(worker.cut, "data", "size", "fail"),
        "items": graph(worker.items, "items", "fail"),
        "fail": graph(worker.fail),
        "wait": graph(worker.wait),
        "endless": graph(worker.endless, "journal", "pause"),
    }


served = all_graphs()
repeat = served["repeat"]
limited = served | {"hold": holding(Worker.bind())}
