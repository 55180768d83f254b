"""Links that are damaged, and strangers at their doors."""

import asyncio
import os
import pickle
import socket

import pytest
import uvloop
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aiodag.channels import frames
from aiodag.channels.doors import Door, Invitation, knock
from aiodag.channels.hub import Hub
from aiodag.channels.link import packet

quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)
numbers = st.integers(0, 2**64 - 1)
sound_frames = st.tuples(st.integers(0, frames.SEGMENT - 1), numbers, numbers, numbers, st.none() | st.binary())
anything = st.recursive(st.none() | st.integers(-(2**63), 2**63) | st.binary(), st.lists, max_leaves=8)
odd_frames = st.tuples(
    st.sampled_from([frames.VALUE, frames.SEGMENT, frames.FREE, frames.BULK, 99]), *[numbers] * 3, anything
)


class Recorder:
    def __init__(self):
        self.frames, self.losses = [], []

    def on_frame(self, link, *frame):
        self.frames.append(frame)

    def on_lost(self, link, error):
        self.losses.append(error)


def feed(pieces):
    """What a link makes of these bytes, followed by the end of the connection."""

    async def run():
        hub = Hub(recorder, 0)
        ours, theirs = socket.socketpair()
        link = hub.connect(ours)
        with theirs:
            for piece in pieces:
                if not link.closed:
                    theirs.sendall(piece)
                    hub.check()
        hub.check()
        hub.close()

    recorder = Recorder()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(run())
    return recorder


@quick
@given(st.lists(st.lists(sound_frames, max_size=4), max_size=4), st.integers(1, 40))
def test_frames_survive_any_split(packets, size):
    data = b"".join(map(packet, packets))
    recorder = feed(data[at : at + size] for at in range(0, len(data), size))
    assert (recorder.frames, recorder.losses) == ([frame for each in packets for frame in each], [None])


@quick
@given(sound_frames, st.lists(sound_frames | odd_frames, max_size=3), st.dictionaries(numbers, st.integers(0, 255)))
@example((0, 0, 0, 0, None), [(frames.BULK, 0, 0, 0, [0, [2**40]])], {})
def test_damage_ends_the_link_once_and_keeps_what_came_before(first, rest, damage):
    data = bytearray(packet(rest))
    for at, byte in damage.items():
        data[at % len(data)] = byte
    recorder = feed([packet([first]) + data])
    assert (recorder.frames[0], len(recorder.losses)) == (first, 1)


def test_an_absurd_length_is_not_waited_for():
    assert "damaged" in str(feed([b"\xff" * 9]).losses[0])


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


async def connect(address):
    return await (
        asyncio.open_unix_connection(address) if isinstance(address, str) else asyncio.open_connection(*address)
    )


@pytest.mark.parametrize("host", [None, "127.0.0.1"], ids=["Unix", "TCP"])
async def test_strangers_are_dropped_and_hold_nobody_up(host, tmp_path):
    door = Door(host)
    address = door.invitation.address
    admitting = asyncio.create_task(door.admit())
    silent = [await connect(address) for _ in range(70)]
    with pytest.raises(OSError, match="secret"):
        await knock(Invitation(address, b"a guess"))
    reader, echoing = await connect(address)
    for _ in range(2):
        echoing.write(await reader.readexactly(32))
    assert await reader.read() == b""
    _, bombing = await connect(address)
    bombing.write(packet([(frames.BUILD, 0, 1, 0, pickle.dumps(Bomb(tmp_path / "bomb")))]))
    assert not admitting.done()
    with await knock(door.invitation) as guest, await admitting as admitted:
        guest.send(b"hello")
        assert await asyncio.get_running_loop().sock_recv(admitted, 100) == b"hello"
    for reader, writer in silent:
        assert len(await reader.read()) <= 32
        writer.close()
    echoing.close()
    bombing.close()
    assert not (tmp_path / "bomb").exists()
    with pytest.raises(OSError):
        await knock(door.invitation)
