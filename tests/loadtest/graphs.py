"""What `aiodag serve` serves to the load tester."""

import aiodag


@aiodag.actor
class Worker:
    def echo(self, text: str = "hello") -> str:
        return text

    def count(self, fail: bool):
        yield from range(3)
        if fail:
            raise RuntimeError("late")


@aiodag.flow
async def chat(messages: list[dict[str, str]], max_tokens: int = 8):
    for word in ("one ", "two ", "three"):
        yield word


@aiodag.flow
async def upload(file: bytes, size: int = 3):
    if (len(file), aiodag.priority.get()) != (size, -2):
        raise aiodag.InvalidInputError("another request was expected")


worker = Worker.bind()
with aiodag.InputNode() as inp:
    echo = worker.echo.bind(inp.text)
with aiodag.InputNode() as inp:
    count = worker.count.bind(inp.fail)

served = {"echo": echo, "count": count, "chat": chat, "upload": upload}
