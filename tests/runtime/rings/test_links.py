"""Links over rings: when they are full, when their writer dies, and when their memory is damaged."""

import asyncio
import contextlib
import mmap
import os
import random
import socket
import subprocess
import sys

import pytest

from aiodag.protocol import frames
from aiodag.transport import rings
from aiodag.transport.reactor import Reactor
from tests.runtime.rings.peer import FRAMES, SMALL_RING, payload_of, sleep_sometimes
from tests.support import PATIENCE, ROOT, until

pytestmark = pytest.mark.skipif(not rings.AVAILABLE, reason="only the compiled form has rings")


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    monkeypatch.setattr(rings, "CAPACITY", SMALL_RING)


class End:
    def __init__(self, sock, on_frame=None):
        self.frames, self.losses = [], []
        self.reactor = Reactor(asyncio.get_running_loop())
        self.link = self.reactor.connect(
            sock,
            lambda _, error: self.losses.append(error),
            on_frame=on_frame or (lambda *frame: self.frames.append((frame[3], frame[5], frame[6]))),
        )

    def send(self, number, size):
        self.link.send(frames.VALUE, b"", number, 0, size, payload_of(number, size))
        self.link.flush()

    @property
    def has_a_whole_prefix(self):
        return self.frames == [(n, size, payload_of(n, size)) for n, (_, size, _) in enumerate(self.frames)]


@pytest.fixture
async def ends(monkeypatch):
    """Gives a writer, a reader, and the memory of the ring between them."""
    memories, create = [], rings.new_shared_file

    def create_and_note(name, size):
        memory, descriptor = create(name, size)
        memories.append(memory)
        return memory, descriptor

    monkeypatch.setattr(rings, "new_shared_file", create_and_note)
    reader, writer = map(End, socket.socketpair())
    await until(lambda: reader.link.ring and writer.link.ring)
    yield writer, reader, memories[0]
    for each in (writer, reader):
        each.reactor.close()
    for memory in memories:
        memory.close()


@contextlib.contextmanager
def peer(role, seed=0, on_frame=None):
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "tests.runtime.rings.peer", role, str(theirs.fileno()), str(seed)]
    with theirs:
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
    end = End(ours, on_frame)
    end.send(0, 0)
    try:
        yield end, process
    finally:
        end.reactor.close()
        process.kill()
        process.wait()


def test_bytes_keep_their_order_through_every_wrap_around_and_a_full_ring_takes_none():
    rng, memory = random.Random(0), mmap.mmap(-1, rings._ring.HEADER_BYTES + SMALL_RING)
    writer, reader, unread = rings._ring.Ring(memory), rings._ring.Ring(memory), b""
    for _ in range(5000):
        data = rng.randbytes(rng.choice([0, 1, 100, 5000, SMALL_RING - 1, SMALL_RING, SMALL_RING + 1]))
        count = writer.write(data)
        assert count == min(len(data), SMALL_RING - len(unread))
        unread += data[:count]
        if rng.random() < 0.4:
            assert reader.read() == unread
            unread = b""


async def test_a_full_ring_does_not_block_its_writer_and_frames_larger_than_it_arrive_whole(ends):
    writer, reader, _ = ends
    sizes = [100, SMALL_RING - 1, SMALL_RING, 0, 20 * SMALL_RING + 1] * 10
    for number, size in enumerate(sizes):
        writer.send(number, size)
    assert reader.frames == []
    await until(lambda: len(reader.frames) == len(sizes))
    assert [size for _, size, _ in reader.frames] == sizes and reader.has_a_whole_prefix


async def test_a_writer_that_waits_for_room_ends_when_its_reader_does(ends):
    writer, reader, _ = ends
    writer.send(0, 10 * SMALL_RING)
    reader.reactor.close()
    await until(lambda: writer.losses)
    assert (writer.losses, reader.frames) == ([None], [])


async def test_a_death_is_noticed_while_another_ring_is_never_empty(ends):
    doomed, reader, _ = ends
    ours, theirs = socket.socketpair()
    busy = End(theirs)
    link = reader.reactor.connect(ours, lambda *_: None, on_frame=lambda *_: busy.send(0, 0))
    try:
        await until(lambda: link.ring)
        busy.send(0, 0)
        doomed.reactor.close()
        await until(lambda: reader.losses)
        assert reader.losses == [None] and not link.closed
    finally:
        busy.reactor.close()


async def test_a_writer_that_is_killed_in_the_middle_of_a_frame_leaves_the_frames_before_it():
    with peer("half a frame") as (end, process):
        process.wait(PATIENCE)  # Nothing reads meanwhile, so the second frame cannot be whole.
        await until(lambda: end.losses)
    assert (end.frames, end.losses) == ([(0, 0, payload_of(0, 10))], [None])


@pytest.mark.parametrize("seed", range(3))
async def test_a_writer_that_is_killed_at_any_moment_leaves_only_whole_frames(seed):
    with peer("until killed", seed) as (end, process):
        await until(lambda: len(end.frames) > 20)
        assert end.link.ring is not None
        process.kill()
        await until(lambda: end.losses)
    assert end.losses == [None] and end.has_a_whole_prefix


@pytest.mark.slow
async def test_ten_million_frames_with_random_sleeps_lose_no_wake_up():
    """Neither end polls or has a timer, and each burst is answered before the next. So a lost wake-up is a hang."""
    rng, expected = random.Random(1), 0

    def on_frame(link, kind, route, number, *_):
        nonlocal expected
        assert number == expected
        expected += 1
        if kind == frames.DONE:
            link.send(frames.DONE, b"", number)
            link.flush()
            sleep_sometimes(rng)

    with peer("bursts", on_frame=on_frame) as (end, _):
        while not end.losses:
            before = expected
            await until(lambda: end.losses or expected > before)  # noqa: B023
    assert (expected, end.losses) == (FRAMES, [None])


@pytest.mark.parametrize("offset", [0, 3, 4, 8, 128, 135], ids=lambda offset: f"byte {offset}")
async def test_a_damaged_ring_header_closes_both_ends_and_delivers_nothing_wrong(ends, offset):
    writer, reader, memory = ends
    writer.send(0, 100)
    await until(lambda: reader.frames)
    if is_writers_own := offset < 128:
        writer.send(1, 100)
    memory[offset] ^= 0x21
    if not is_writers_own:
        writer.send(1, 100)
    await until(lambda: writer.losses and reader.losses)
    assert "header is damaged" in str((reader if is_writers_own else writer).losses)
    assert reader.frames == [(0, 100, payload_of(0, 100))]


@pytest.mark.parametrize("offset", [0, 1, frames.HEADER.size - 1], ids=["kind", "form", "size"])
async def test_a_damaged_frame_header_in_a_ring_closes_the_link(ends, offset):
    writer, reader, memory = ends
    writer.send(0, 100)
    memory[rings._ring.HEADER_BYTES + offset] = 0xFF
    await until(lambda: writer.losses)
    assert "the link is damaged" in str(reader.losses) and reader.frames == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_neither_writes_to_its_parents_ring_nor_reads_from_it(ends):
    writer, reader, _ = ends
    writer.send(0, 10)
    if not (child := os.fork()):
        try:
            writer.send(99, 10)
            reader.link.read_ring()
        finally:
            os._exit(len(reader.frames))
    assert os.waitpid(child, 0)[1] == 0
    writer.send(1, 10)
    await until(lambda: len(reader.frames) == 2)
    assert reader.has_a_whole_prefix


async def test_an_end_without_rings_keeps_both_directions_on_the_socket(monkeypatch):
    ours, theirs = socket.socketpair()
    compiled = End(ours)
    monkeypatch.setattr(rings, "AVAILABLE", False)
    ends = (compiled, End(theirs))
    for end in ends:
        end.send(0, 10)
    await until(lambda: all(end.frames for end in ends))
    assert all(end.has_a_whole_prefix and end.link.ring is None for end in ends)
    for end in ends:
        end.reactor.close()
