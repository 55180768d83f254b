"""The conformance suite: every kind of channel behaves in the same way."""

import asyncio
import socket
from types import SimpleNamespace

import numpy
import pytest

from aiodag.protocol import frames
from aiodag.serialization.values import Packer
from aiodag.transport import arena, rings
from aiodag.transport.handshake import Listener, connect
from aiodag.transport.reactor import Reactor
from aiodag.transport.streams import CAPACITY, LinkInbox, LinkWriter, LocalWriter
from tests.support import until

ADDRESS = (b"route", 2, 3)


class PackingWriter:
    """Takes values, as a LocalWriter does."""

    def __init__(self, *arguments):
        self._writer = LinkWriter(*arguments)

    def __getattr__(self, name):
        return getattr(self._writer, name)

    def put(self, item):
        return self._writer.put(Packer().pack(item))

    async def write(self, item):
        await self._writer.write(Packer().pack(item))


class BothEnds:
    """Owns a link channel's two ends, as two actors would."""

    def __init__(self, sockets, on_frame=None):
        self.reactor = Reactor(asyncio.get_running_loop())
        self.links = [self.reactor.connect(each, self.on_lost, on_frame=on_frame or self.on_frame) for each in sockets]
        self.writer = PackingWriter(self.links[0], ADDRESS, {ADDRESS[2]: 0})
        self.inbox = LinkInbox().attach(self.links[1], ADDRESS)

    def on_frame(self, link, kind, route, request, edge, amount, payload):
        assert (route, request, edge) == ADDRESS
        {
            frames.ITEMS: lambda: self.inbox.receive(payload),
            frames.END: self.inbox.end,
            frames.CREDIT: lambda: self.writer.refund(amount),
            frames.CLOSE: self.writer.close_readers,
        }[kind]()

    def on_lost(self, link, error):
        self.inbox.end(error or ConnectionError())

    def sever(self):
        self.links[0].finish(10)
        self.reactor.disconnect(self.links[0])


@pytest.fixture(params=["in process", "socket", "shared memory", "ring", "ring without an arena", "TCP"])
async def channel(request, monkeypatch):
    if request.param == "in process":
        writer = LocalWriter(CAPACITY)
        yield SimpleNamespace(writer=writer, inbox=writer.inbox, sever=lambda: writer.inbox.end(ConnectionError()))
        return
    has_rings = request.param.startswith("ring")
    if has_rings and not rings.AVAILABLE:
        pytest.skip("only the compiled form has rings")
    monkeypatch.setattr(rings, "AVAILABLE", has_rings)
    monkeypatch.setattr(arena, "AVAILABLE", request.param in ("shared memory", "ring"))
    if request.param == "TCP":
        listener = Listener("127.0.0.1")
        ends = BothEnds(await asyncio.gather(listener.accept(), connect(listener.endpoint)))
    else:
        ends = BothEnds(socket.socketpair())
    await until(lambda: all((link.ring is not None) == has_rings for link in ends.links))
    yield ends
    ends.reactor.close()
    for reader in list(ends.inbox._readers):
        reader.leave()


@pytest.fixture(params=[8, 100_000], ids=["small", "large"])
def item(request):
    return lambda number: numpy.full(request.param, number, "i4")


async def write_all(writer, items):
    for each in items:
        await writer.write(each)
    writer.end()


async def numbers(reader):
    return [int(each.max()) async for each in reader if each.min() == each.max()]


async def test_every_reader_gets_every_item_in_order(channel, item):
    readers = [numbers(channel.inbox.reader()) for _ in range(3)]
    *results, _ = await asyncio.gather(*readers, write_all(channel.writer, map(item, range(200))))
    assert results == [list(range(200))] * 3


async def test_values_of_any_size_arrive_intact(channel):
    sizes = [0, 1, 65_500, 65_536, 300_000, 40 << 20, 3]
    values = [numpy.random.default_rng(size).bytes(size) for size in sizes]
    reader = channel.inbox.reader()
    writing = asyncio.create_task(write_all(channel.writer, values))
    assert [each async for each in reader] == values
    await writing


@pytest.mark.slow
async def test_large_tensors_arrive_intact(channel):
    import torch

    tensors = [torch.randn(1 << 20) for _ in range(3)]
    reader = channel.inbox.reader()
    writing = asyncio.create_task(write_all(channel.writer, tensors))
    assert torch.stack([each async for each in reader]).equal(torch.stack(tensors))
    await writing


async def test_small_items_share_a_frame_only_with_their_neighbours_in_the_same_stream():
    seen, other = [], (b"route", 9, 3)
    ends = BothEnds(
        socket.socketpair(), lambda link, kind, route, request, *rest: seen.append((kind, request, rest[-1]))
    )
    for address, item in [(ADDRESS, b"a"), (ADDRESS, b"b"), (other, b"c"), (ADDRESS, b"d")]:
        ends.links[0].send_item(address, item)
    ends.writer.begin()
    ends.links[0].send_item(ADDRESS, b"e")
    await until(lambda: seen)
    ends.reactor.close()
    assert seen == [
        (frames.ITEMS, 2, [b"a", b"b"]),
        (frames.ITEMS, 9, [b"c"]),
        (frames.ITEMS, 2, [b"d"]),
        (frames.BEGIN, 2, b""),
        (frames.ITEMS, 2, [b"e"]),
    ]


async def test_the_slowest_reader_bounds_the_writer(channel, item):
    quick, slow = channel.inbox.reader(), channel.inbox.reader()
    written = []
    writing = asyncio.create_task(write_all(channel.writer, (written.append(n) or item(n) for n in range(200))))
    reading = asyncio.create_task(numbers(quick))
    await until(lambda: channel.writer.full and len(slow.entries) == len(written))
    assert len(written) <= CAPACITY
    assert await numbers(slow) == await reading == list(range(200))
    await writing


async def test_a_cancelled_read_loses_nothing(channel, item):
    reader = channel.inbox.reader()
    for number in range(50):
        reading = asyncio.create_task(reader.read())
        await asyncio.sleep(0)
        channel.writer.put(item(number))
        reading.cancel()
        await asyncio.wait([reading])
        assert (await reader.read())[0] == number


async def test_a_cancelled_write_has_sent_its_item_once(channel, item):
    reader = channel.inbox.reader()
    written = []
    writing = asyncio.create_task(write_all(channel.writer, (written.append(n) or item(n) for n in range(200))))
    await until(lambda: channel.writer.full)
    writing.cancel()
    channel.writer.end()
    assert await numbers(reader) == written


async def test_a_reader_that_leaves_holds_nobody_back(channel, item):
    staying, leaving = channel.inbox.reader(), channel.inbox.reader()
    writing = asyncio.create_task(write_all(channel.writer, map(item, range(200))))
    await leaving.read()
    leaving.leave()
    assert await numbers(staying) == list(range(200))
    assert await numbers(leaving) == []
    await writing


async def test_the_writer_learns_that_all_readers_have_left(channel, item):
    reader = channel.inbox.reader()
    writing = asyncio.create_task(write_all(channel.writer, map(item, range(200))))
    await reader.read()
    reader.leave()
    await writing
    assert channel.writer.has_no_readers


async def test_a_broken_channel_gives_what_was_sent_and_then_raises(channel):
    reader = channel.inbox.reader()
    await channel.writer.write("sent")
    channel.sever()
    assert await reader.read() == "sent"
    with pytest.raises(ConnectionError):
        await reader.read()
