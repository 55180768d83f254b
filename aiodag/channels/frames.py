"""The frames that links carry: `(kind, graph, request, edge, payload)`, with 0 or None where unused.

Kinds are plain integers, because they are compared for every frame.
"""

from typing import Any, Final, TypeAlias

Frame: TypeAlias = tuple[int, int, int, int, Any]

# Along an edge.
VALUE: Final = 0  # the parts that the receiver needs from a source that has ended
ITEM: Final = 1  # the parts of one item of a stream
END: Final = 2  # the stream has no more items

# Back along an edge.
TAKEN: Final = 3  # a large VALUE, of this many bytes, no longer waits for a busy actor
CREDIT: Final = 4  # items of this total cost have been read
LEFT: Final = 5  # every reader of the stream has left

# About a request.
DONE: Final = 6  # to the caller: all of this actor's calls have ended
FAILED: Final = 7  # to the caller: the packed exception
CANCEL: Final = 8  # the sender will send nothing more about this request
RELEASED: Final = 9  # to the caller: this actor has forgotten the cancelled request

# From the caller to an actor. One with a number as its `request` gets a REPLY with that number.
BUILD: Final = 10  # construct the object
CONNECT: Final = 11  # the descriptor is a link to the actor whose number is in `edge`
INSTALL: Final = 12  # a graph's program
UNINSTALL: Final = 13
DROP: Final = 14  # the sequence whose number is in `edge` has ended
STOP: Final = 15

# From an actor to the caller.
REPLY: Final = 16  # None, or a packed exception
FIGURES: Final = 17  # a graph's running totals, for `stats()`

# Between the two ends of a link.
SEGMENT: Final = 18  # the descriptor is more shared memory
FREE: Final = 19  # the receiver is done with these slabs
