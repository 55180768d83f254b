"""The frames that links carry: `(kind, graph, request, edge, payload)`, with 0 or None where unused.

Kinds are plain integers, because they are compared for every frame.
"""

from typing import Any, Final, TypeAlias

Frame: TypeAlias = tuple[int, int, int, int, Any]

# Along an edge.
VALUE: Final = 0  # the parts that the receiver needs from a source that has ended
BEGIN: Final = 1  # a stream's producer has started, so a LEFT will find it from now on
ITEM: Final = 2  # the parts of one item of a stream
END: Final = 3  # the stream has no more items

# Back along an edge.
TAKEN: Final = 4  # a large VALUE, of this many bytes, no longer waits for a busy actor
CREDIT: Final = 5  # items of this total cost have been read
LEFT: Final = 6  # every reader of the stream has left

# About a request.
DONE: Final = 7  # to the caller: all of this actor's calls have ended
FAILED: Final = 8  # to the caller: the packed exception
CANCEL: Final = 9  # the sender will send nothing more about this request
RELEASED: Final = 10  # to the caller: this actor has forgotten the cancelled request

# From the caller to an actor. One with a number as its `request` gets a REPLY with that number.
BUILD: Final = 11  # construct the object
CONNECT: Final = 12  # the descriptor is a link to the actor whose number is in `edge`
INSTALL: Final = 13  # a graph's program
UNINSTALL: Final = 14
DROP: Final = 15  # the sequence whose number is in `edge` has ended
STOP: Final = 16

# From an actor to the caller.
REPLY: Final = 17  # None, or a packed exception
FIGURES: Final = 18  # a graph's running totals, for `stats()`

# Between the two ends of a link.
SEGMENT: Final = 19  # the descriptor is more shared memory
FREE: Final = 20  # the receiver is done with these slabs
