"""Links carry frames. A frame is a fixed header, then its route, and then its payload."""

import struct
from typing import Final

VERSION: Final = 5
"""It changes whenever a frame or a message does. A controller refuses a worker that has another."""

HEADER: Final = struct.Struct("<BBIQIQQ")
"""It holds the kind, the payload's form, the route's size, the request, the edge, an amount, and the payload's size."""

VALUE: Final = 0  # A source has ended, and these are the parts of its value that the receiver reads.
BEGIN: Final = 1  # A stream's producer has started, so a CLOSE will find it from now on.
ITEMS: Final = 2  # These are the next items of a stream.
END: Final = 3  # A stream has no more items. The amount says how it ended.
CONTEXT: Final = 4  # This is the request's name, trace and priority. The amount is its group. It precedes all else.
CANCEL: Final = 5  # The request is cancelled, and the sender will send nothing more about it.
CREDIT: Final = 6  # The receiver acknowledges this amount of bytes: of a stream or, with no request, of a value.
CLOSE: Final = 7  # Every reader of the stream has left.
DONE: Final = 8  # To the client: all of this worker's calls have ended.
FAILED: Final = 9  # To the client: a call raised. The amount is 1 if earlier items are still on their way.
RELEASED: Final = 10  # To the client: this worker has forgotten the cancelled request.
MESSAGE: Final = 11  # It holds a control message in the place of a route, and the payload is its attachment.

# The forms of a payload.
INLINE: Final = 0
LIST: Final = 1  # A MessagePack list of small items.
PARTS: Final = 2  # A MessagePack list that says where each part of a large value is.


class ProtocolError(Exception):
    """The other end sent something that it must not. The link is closed, because frames may have been lost."""


class Route:
    """A route names the processes that one attempt of a request runs on. Every frame of the attempt carries it."""

    def __init__(self, key: bytes) -> None:
        numbers: tuple[int, ...] = struct.unpack(f"<{len(key) // 4}I", key)
        self.key = key
        """This is the route as it is sent. Its first four bytes are the deployment."""
        self.deployment = numbers[0]
        self.epoch = numbers[1]
        """It changes whenever the graph's process groups are formed anew."""
        self.peers = numbers[2:]
        """It has a worker's id for each place, and then the client's. So the place CLIENT, -1, is an index too."""


def route_through(deployment: int, epoch: int, peers: tuple[int, ...]) -> Route:
    return Route(struct.pack(f"<{2 + len(peers)}I", deployment, epoch, *peers))


def encode(kind: int, form: int, route: bytes, request: int, edge: int, amount: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, form, len(route), request, edge, amount, len(payload)) + route + payload
