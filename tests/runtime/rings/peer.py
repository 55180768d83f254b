"""`python -m tests.runtime.rings.peer ROLE SOCKET SEED` is the other process of a link that has rings."""

import asyncio
import os
import random
import signal
import socket
import sys
import time

from aiodag.protocol import frames
from aiodag.transport import rings
from aiodag.transport.reactor import Reactor

SMALL_RING = 1 << 15
FRAMES = 10_000_000


def payload_of(number, size):
    return bytes([number % 251]) * size


def sleep_sometimes(rng):
    """Most pauses are about as long as it takes to fall asleep, which is where a wake-up could be lost."""
    if (choice := rng.random()) < 0.002:
        time.sleep(rng.random() * 0.001)
    elif choice < 0.5:
        until = time.perf_counter() + rng.random() * 20e-6
        while time.perf_counter() < until:
            pass


async def main(role, sock, rng):
    rings.CAPACITY = SMALL_RING
    reactor, answers = Reactor(asyncio.get_running_loop()), asyncio.Queue()
    link = reactor.connect(sock, lambda *_: os._exit(0), on_frame=lambda *frame: answers.put_nowait(frame))
    await answers.get()  # It follows the offer of a ring.
    if role == "half a frame":
        link.send(frames.VALUE, b"", 0, 0, 0, payload_of(0, 10))
        link.send(frames.VALUE, b"", 1, 0, 1 << 30, payload_of(1, 3 * SMALL_RING))
        link.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    sent, send = 0, link.send
    while role == "until killed":
        send(frames.VALUE, b"", sent, 0, size := rng.randrange(2 * SMALL_RING), payload_of(sent, size))
        link.finish(60)
        sent += 1
    while sent < FRAMES:
        burst = min(rng.choice([1, 1, 2, 10, 100, 1500]), FRAMES - sent)
        for number in range(sent, sent + burst - 1):
            send(frames.VALUE, b"", number)
        sent += burst
        send(frames.DONE, b"", sent - 1)
        link.flush()
        sleep_sometimes(rng)
        await answers.get()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), random.Random(int(sys.argv[3]))))
