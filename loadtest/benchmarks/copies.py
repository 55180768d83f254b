"""`python -m benchmarks.copies` sets three stages that each make a new tensor beside the same work with bare copies.

A bare stage reads its tensor in shared memory, copies its result to the next stage's memory, and sends it one byte.
"""

import contextlib
import json
import mmap
import multiprocessing
import os
import select
import socket
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import Any

import torch
import uvloop

import aiodag
from benchmarks.chains import declare
from benchmarks.turns import medians_in_turns
from benchmarks.work import Figures

_STAGES = 3
_ELEMENTS = 1 << 20
_BYTES = 4 * _ELEMENTS
_POLL_SECONDS = 0.01


def _receive(sock: socket.socket, polls: bool) -> bytes:
    """Polling ends after a while, so that the other contenders have the cores in their turns."""
    until = perf_counter() + _POLL_SECONDS * polls
    while perf_counter() < until and not select.select([sock], [], [], 0)[0]:
        os.sched_yield()
    return sock.recv(1)


def _send(tensor: torch.Tensor, memory: mmap.mmap, sock: socket.socket) -> None:
    memory[:] = tensor.numpy().data.cast("B")
    sock.send(b".")


def _stage(memories: list[mmap.mmap], inbox: socket.socket, outbox: socket.socket, polls: bool) -> None:
    while _receive(inbox, polls):
        _send(torch.frombuffer(memories[0], dtype=torch.float32) + 1, memories[1], outbox)


@contextlib.contextmanager
def _bare_chain(polls: bool) -> Iterator[Callable[[torch.Tensor], Awaitable[Any]]]:
    memories = [mmap.mmap(-1, _BYTES) for _ in range(_STAGES + 1)]
    senders, receivers = zip(*(socket.socketpair() for _ in memories), strict=True)

    async def call(tensor: torch.Tensor) -> torch.Tensor:
        _send(tensor, memories[0], senders[0])
        _receive(receivers[-1], polls)
        return torch.frombuffer(memories[-1], dtype=torch.float32)

    with contextlib.ExitStack() as stack:
        for at in range(_STAGES):
            arguments = (memories[at : at + 2], receivers[at], senders[at + 1], polls)
            (process := multiprocessing.get_context("fork").Process(target=_stage, args=arguments)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield call


def _timer(call: Callable[[torch.Tensor], Awaitable[Any]]) -> Callable[[], Awaitable[float]]:
    tensor = torch.arange(_ELEMENTS, dtype=torch.float32)

    async def time_once() -> float:
        started = perf_counter()
        result = await call(tensor)
        seconds = perf_counter() - started
        if result[-1] != _ELEMENTS - 1 + _STAGES:
            raise AssertionError("a chain gave a wrong answer")
        return seconds * 1e6

    return time_once


async def main(bare: dict[str, Any]) -> Figures:
    with aiodag.InputNode() as inp:
        node = inp
        for _ in range(_STAGES):
            node = declare().add_one.bind(node)
    async with aiodag.compile(node) as dag:
        calls = {"new_tensors": dag.execute, **bare}
        return await medians_in_turns({name: _timer(call) for name, call in calls.items()}, turns=10, repeats=50)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with _bare_chain(polls=False) as sleeping, _bare_chain(polls=True) as polling:
        print(json.dumps(uvloop.run(main({"bare_sleeping": sleeping, "bare_polling": polling}))))
