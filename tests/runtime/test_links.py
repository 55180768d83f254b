"""Links that are damaged, and connections that do not have the token."""

import asyncio
import os
import pickle
import socket

import msgspec
import pytest
import uvloop
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec import inspect as types

import aiodag
from aiodag.protocol import frames, messages
from aiodag.transport import handshake, rings
from aiodag.transport.arena import Arena
from aiodag.transport.handshake import Endpoint, Listener
from aiodag.transport.reactor import Reactor
from aiodag.transport.segments import SharedMemory
from tests.fuzzing import SEEDS, damaged, seeded
from tests.kit import Kit
from tests.support import until

numbers = st.integers(0, 2**32 - 1)
fields = (st.binary(), numbers, numbers, numbers)
sound_frames = st.tuples(st.integers(0, frames.MESSAGE - 1), st.just(frames.INLINE), *fields, st.binary())
anything = st.recursive(st.none() | st.integers(-(2**63), 2**63) | st.binary(), st.lists, max_leaves=8)
odd_frames = st.tuples(
    st.sampled_from([frames.VALUE, frames.MESSAGE, 99]),
    st.integers(0, 3),
    *fields,
    anything.map(msgspec.msgpack.encode),
)
DAMAGE = frames.ProtocolError | msgspec.DecodeError | UnicodeDecodeError
"""A link that ends with any other exception has a bug."""


def encoded(some):
    return b"".join(frames.encode(*frame) for frame in some)


def delivered(frame):
    return frame[0], *frame[2:]


def feed(pieces, **handlers):
    """Gives the frames and the losses that a link makes of these bytes, followed by the end of the connection."""
    seen, losses = [], []

    async def run():
        reactor = Reactor(asyncio.get_running_loop())
        ours, theirs = socket.socketpair()
        link = reactor.connect(
            ours, lambda _, error: losses.append(error), on_frame=lambda *each: seen.append(each[1:]), **handlers
        )
        with theirs:
            for piece in pieces:
                if not link.closed:
                    theirs.sendall(piece)
                    reactor.check()
        reactor.check()
        reactor.close()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(run())
    return seen, losses


@seeded
@given(st.lists(sound_frames, max_size=8), st.integers(1, 60))
def test_frames_survive_any_split(some, size):
    data = encoded(some)
    assert feed(data[at : at + size] for at in range(0, len(data), size)) == (list(map(delivered, some)), [None])


@seeded
@given(
    sound_frames,
    st.lists(sound_frames | odd_frames, min_size=1, max_size=3),
    st.dictionaries(numbers, st.integers(0, 255)),
)
@example((0, 0, b"", 0, 0, 0, b""), [(0, frames.PARTS, b"", 0, 0, 0, msgspec.msgpack.encode([2**40]))], {})
def test_damage_ends_the_link_once_and_keeps_what_came_before(first, rest, damage):
    data = bytearray(encoded(rest))
    for at, byte in damage.items():
        data[at % len(data)] = byte
    seen, losses = feed([encoded([first]) + data])
    assert (seen[0], len(losses)) == (delivered(first), 1)
    assert isinstance(losses[0], DAMAGE | None)


def plain_form(kind):
    """Draws a value of this msgspec type, as MessagePack has it."""
    match kind:
        case types.StructType(array_like=True):
            return st.tuples(*[st.just(kind.tag)] * bool(kind.tag), *(plain_form(each.type) for each in kind.fields))
        case types.StructType():
            return st.fixed_dictionaries({each.name: plain_form(each.type) for each in kind.fields})
        case types.UnionType():
            return st.one_of(map(plain_form, kind.types))
        case types.TupleType():
            return st.tuples(*map(plain_form, kind.item_types))
        case types.CollectionType():
            return st.lists(plain_form(kind.item_type), max_size=2)
        case types.DictType():
            return st.dictionaries(plain_form(kind.key_type), plain_form(kind.value_type), max_size=2)
    leaves = {types.IntType: numbers, types.FloatType: numbers, types.BoolType: st.booleans(), types.StrType: st.text()}
    return (leaves | {types.BytesType: st.binary()}).get(type(kind), st.none())


def test_a_control_message_arrives_as_its_own_type_or_ends_the_link():
    taken_kinds, losses = set(), []

    @settings(seeded, max_examples=SEEDS // 20)
    @given(st.data())
    def check(kind, data):
        sound = data.draw(plain_form(types.type_info(kind)))
        at = data.draw(st.integers(0, len(sound)))
        odd = [*sound[:at], data.draw(anything), *sound[at + 1 :]]
        for message in (
            *map(msgspec.msgpack.encode, (sound, odd)),
            data.draw(damaged(st.just(msgspec.msgpack.encode(sound)))),
        ):
            taken, after = [], (frames.VALUE, frames.INLINE, b"route", 1, 2, 3, b"after")
            both = encoded([(frames.MESSAGE, frames.INLINE, message, 5, 0, 0, b"attached"), after])
            seen, (loss,) = feed([both], on_message=lambda _, *each: taken.append(each))  # noqa: B023
            assert seen == ([] if loss else [delivered(after)])
            assert isinstance(loss, DAMAGE | None)
            assert [each[1:] for each in taken] in ([], [(5, b"attached")])
            taken_kinds.update(type(each[0]) for each in taken)
            losses.append(loss)

    kinds = messages._concrete(messages.Message)
    for kind in kinds:
        check(kind)
    assert taken_kinds == {each for each in kinds if not issubclass(each, messages.MemoryReport)}
    assert any(losses)


async def test_a_frame_can_name_only_bytes_of_a_slab_that_was_announced():
    receiver = Arena(SharedMemory(False), lambda _: None, lambda *_: None)
    sender = Arena(
        SharedMemory(False), lambda _: None, lambda message, file: receiver.on_message(message, lambda: file)
    )
    (segment, start), outcomes = sender.store([b"a" * 2**16], 2**16), set()
    sizes = st.sampled_from([0, 1, 2**16, 2**16 + 1, -1, -(2**16), 2**30, 2**40])

    @seeded
    @given(st.sampled_from([segment, segment + 1]), sizes, sizes)
    def check(named, offset, size):
        try:
            view = receiver.view(named, start + offset, size)
        except frames.ProtocolError:
            outcomes.add("refused")
        else:
            outcomes.add("lent")
            assert (named, offset % 2**16, 0 < len(view) == size <= 2**16) == (segment, 0, True)
            assert offset or bytes(view) == b"a" * size

    try:
        check()
    finally:
        sender.close()
        receiver.close()
    assert outcomes == {"refused", "lent"}


def test_an_absurd_length_is_not_waited_for():
    assert "damaged" in str(feed([b"\xff" * frames.HEADER.size])[1][0])


@pytest.mark.parametrize(
    ("kind", "message", "cause"),
    [
        (99, b"", "unknown kind 99"),
        (frames.MESSAGE, msgspec.msgpack.encode(["Reboot"]), "Invalid value 'Reboot'"),
        (frames.MESSAGE, msgspec.msgpack.encode(["Uninstall", "one"]), "Expected `int`"),
        (frames.MESSAGE, messages.encode(messages.Stop()), "does not take Stop()"),
    ],
)
def test_what_a_link_does_not_know_or_expect_closes_it(kind, message, cause):
    seen, (loss,) = feed([frames.encode(kind, frames.INLINE, message, 0, 0, 0, b"")])
    assert (seen, cause in str(loss)) == ([], True)


async def test_a_worker_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(frames, "VERSION", frames.VERSION + 1)
    with aiodag.InputNode():
        graph = Kit.bind().pid.bind()
    with pytest.raises(aiodag.GraphError, match="install the same aiodag on every host"):
        await aiodag.compile(graph, launcher="local")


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
    listener = Listener(host)
    address = listener.endpoint.address
    admitting = asyncio.create_task(listener.accept())
    silent = [await connect(address) for _ in range(70)]
    with pytest.raises(OSError, match="token"):
        await handshake.connect(Endpoint(address, b"a guess"))
    reader, echoing = await connect(address)
    for _ in range(2):
        echoing.write(await reader.readexactly(32))
    assert await reader.read() == b""
    _, bombing = await connect(address)
    bombing.write(encoded([(frames.VALUE, 0, b"", 1, 0, 0, pickle.dumps(Bomb(tmp_path / "bomb")))]))
    assert not admitting.done()
    with await handshake.connect(listener.endpoint) as guest, await admitting as admitted:
        guest.send(b"hello")
        assert await asyncio.get_running_loop().sock_recv(admitted, 100) == b"hello"
    for reader, writer in silent:
        assert len(await reader.read()) <= 32
        writer.close()
    echoing.close()
    bombing.close()
    assert not (tmp_path / "bomb").exists()
    with pytest.raises(OSError):
        await handshake.connect(listener.endpoint)


@pytest.mark.parametrize("carrier", ["socket", "ring", "TCP"])
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def test_a_death_is_noticed_with_bytes_unread_at_both_ends(monkeypatch, carrier, new_loop):
    """The connection is then reset, which uvloop reports only once."""
    if carrier == "ring" and not rings.AVAILABLE:
        pytest.skip("only the compiled form has rings")
    monkeypatch.setattr(rings, "AVAILABLE", carrier == "ring")
    seen, losses = [], []

    def pair():
        if carrier != "TCP":
            return socket.socketpair()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return socket.create_connection(listener.getsockname()), listener.accept()[0]

    async def run():
        survivor, doomed = reactors = [Reactor(asyncio.get_running_loop()) for _ in range(2)]
        sockets = pair()
        ours = survivor.connect(sockets[0], lambda _, e: losses.append(e), on_frame=lambda *each: seen.append(each[3]))
        theirs = doomed.connect(sockets[1], lambda *_: None, on_frame=lambda *_: None)
        try:
            await until(lambda: carrier != "ring" or (ours.ring and theirs.ring))
            for link in (ours, theirs):
                link.send(frames.VALUE, b"", 7)
                link.flush()
            # A shutdown, which `close` begins with, is more notice than a killed process gives.
            with monkeypatch.context() as patch:
                patch.setattr(socket.socket, "shutdown", lambda *_: None)
                doomed.close()
            await until(lambda: losses)
        finally:
            for each in reactors:
                each.close()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(run())
    assert (seen, losses) == ([7], [None])
