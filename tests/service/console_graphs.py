"""The graphs that the console's tests serve."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import aiodag
from tests.service import media_graphs
from tests.service.graphs import Worker, all_graphs, graph, holding
from tests.support import Journal

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@aiodag.actor
class Stage:
    def __init__(self, journal=None):
        self.journal = journal and Journal(journal)

    async def __aenter__(self):
        if self.journal and "hold starts" in self.journal.entries:
            await self.journal.sees("start")
        self.thread = ThreadPoolExecutor(1)
        return self

    async def __aexit__(self, *_):
        self.thread.shutdown()

    def light(self, value):
        return value

    def heavy(self, value):
        time.sleep(0.02)
        return value

    async def remote(self, value):
        await asyncio.sleep(0.2)
        return value

    async def threaded(self, value):
        await asyncio.get_running_loop().run_in_executor(self.thread, time.sleep, 0.02)
        return value

    def block(self, journal: str):
        Journal(journal).block_until("go")

    def join(self, *values):
        return values[0]


@aiodag.flow
async def typed(
    count: int, /, mode: Literal["a", "b"] = "b", ratio: float = 0.5, *, loud: bool = True, note: str | None = None
) -> str:
    return repr((count, mode, ratio, loud, note))


@aiodag.flow
async def words(prompt):
    for word in prompt.upper().split(","):
        yield word


@aiodag.flow
async def chat(
    messages: list[dict[str, str]] | None = None,
    prompt: str | list[int] | None = None,
    max_tokens: int = 1,
    stop: str | list[str] | None = None,
    system: str = "",
    user: str = "",
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int | None = None,
    journal: str = "",
):
    """It has the inputs and the items of a language model's, and repeats what it was sent."""
    if (messages is None) == (prompt is None):
        raise aiodag.InvalidInputError("give either messages or a prompt")
    yield {"prompt_tokens": 3}
    if journal:
        await Journal(journal).sees("go")
    for _ in range(max_tokens):
        yield repr(prompt or messages[0]["role"])
        yield {"text": "!\n"}
    yield {"finish_reason": "length", "prompt_tokens": 3, "completion_tokens": 2 * max_tokens}


def chain(*methods):
    with aiodag.InputNode() as inp:
        node = inp
        for method in methods:
            node = method.bind(node)
    return node


def console_graphs():
    front, back, apart, marked_up = (Stage.options(name=name).bind() for name in ("front", "back", "apart", MARKUP))

    @aiodag.flow(inner=holding(Worker.options(name="holder").bind()), stages=chain(front.light, back.light, back.heavy))
    async def nested(inner, stages, value):
        return await stages.execute(value)

    with aiodag.InputNode() as inp:
        fan = back.join.bind(*(front.light.bind(inp) for _ in range(5)), inp)
    media = {name: media_graphs.served[name] for name in ("flip", "halves", "describe", "measure", "shout")}
    return (
        all_graphs()
        | media
        | {
            "typed": typed,
            "words": words,
            "chat": chat,
            "nested": nested,
            "fan": fan,
            "long": chain(*[front.light, back.light] * 16),
            "narrow": aiodag.compile(chain(front.light, back.remote), max_inflight=2),
            "remote": chain(front.light, back.remote),
            "threaded": chain(front.light, back.threaded),
            # In a process, so that they do not block the server.
            "heavy": aiodag.compile(chain(apart.heavy), launcher="local"),
            "block": aiodag.compile(chain(apart.block), launcher="local"),
            "markup": graph(marked_up.light),
        }
    )


served = console_graphs()
few = {name: served[name] for name in ("echo", "endless")}
