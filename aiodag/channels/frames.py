"""The frames that links carry: `(kind, graph, request, edge, payload)`, with 0 or None where unused.

Kinds are plain integers, because they are compared for every frame.
"""

from typing import Any, Final, TypeAlias

Frame: TypeAlias = tuple[int, int, int, int, Any]
Address: TypeAlias = tuple[int, int, int]
"""A graph, a request and an edge."""

# Along an edge.
VALUE: Final = 0  # the parts that the receiver needs from a source that has ended
BEGIN: Final = 1  # a stream's producer has started, so a LEFT will find it from now on
ITEM: Final = 2  # the parts of one item of a stream
ITEMS: Final = 3  # a list of small ones
END: Final = 4  # the stream has no more items; and how it ended
TENSORS: Final = 5  # which buffers of the VALUE or ITEM before it come by the edge's own transport
TAG: Final = 6  # before all else, for a request that has a name or a trace: those, pickled

# Back along an edge.
TAKEN: Final = 10  # a large VALUE, of this many bytes, no longer waits for a busy actor
CREDIT: Final = 11  # items of this total cost have been read
LEFT: Final = 12  # every reader of the stream has left
COPIED: Final = 13  # the receiver is done with a value in this segment of GPU memory

# About a request.
DONE: Final = 15  # to the caller: all of this actor's calls have ended
FAILED: Final = 16  # to the caller: the packed exception. `edge` is 1 if earlier items may still be on their way
CANCEL: Final = 17  # the sender will send nothing more about this request
RELEASED: Final = 18  # to the caller: this actor has forgotten the cancelled request

# From the caller to one graph on an actor.
DROP: Final = 20  # the sequence whose number is in `edge` has ended
PASS: Final = 21  # answers the ARRIVE whose ticket is in `edge`: false if a rank skipped, or why it failed

# From the caller to an actor. One with a number as its `request` gets a REPLY with that number.
GONE: Final = 29  # the actor whose number is in `edge` is dead, even if a child of it holds its link open
BUILD: Final = 30  # construct the object
WIRE: Final = 31  # a step in making a socket, or in putting it to use: a method of the switchboard, with its arguments
SOCKET: Final = 32  # the descriptor is the socket whose ticket is in `edge`
DISCARD: Final = 33  # that ticket is no longer needed
INSTALL: Final = 34  # a graph's program
UNINSTALL: Final = 35
GPU: Final = 36  # which GPU does it use? Its courier uses that one from now on
STOP: Final = 37
RECORD: Final = 38  # start keeping the times of calls
RECORDED: Final = 39  # stop, and answer with them

# From an actor to the caller. `edge` holds a ticket where an answer is due.
OFFER: Final = 40  # a collective or a send can be launched; answered by GO or SIT_OUT
ARRIVE: Final = 41  # a call waits at a barrier
WITHDRAW: Final = 42  # it no longer does
BROKEN: Final = 43  # a process group failed, and why
FIGURES: Final = 44  # for `stats()`: what a graph's calls have done since the last or, with no graph, busy seconds
REPLY: Final = 45  # a value, or a packed exception
FATAL: Final = 46  # why this actor cannot go on: its ranks have diverged, or its CUDA context is dead
PROGRESS: Final = 47  # from the reporter, which answers a PROBE
SEVERED: Final = 48  # the link to the actor whose number is in `edge` is closed or cut
SPAN: Final = 49  # a call of a traced request has ended

# From the caller to a courier. One with a number as its `request` gets a REPLY.
GO: Final = 50
SIT_OUT: Final = 51
RECEIVE: Final = 52  # tensors are being sent along this edge
CONNECT: Final = 53  # have the graph's NCCL groups connect
DRAIN: Final = 54  # answer once all earlier orders have been carried out
SHARE: Final = 55  # answer with the handle of some GPU memory
MAP: Final = 56  # try to read the GPU memory with this handle
UNSHARE: Final = 57  # no actor reads the GPU memory that the graph has shared any more

# From the caller to a reporter.
PROBE: Final = 58  # how far have these requests got?
METRICS: Final = 59  # what is in the actor's Prometheus registry? It gets a REPLY
HALT: Final = 60  # launch and deliver no more of a graph's tensors. It gets a REPLY from the courier
DISBAND: Final = 61  # abort a graph's process groups. It gets one too

# Between the two ends of a link.
SEGMENT: Final = 70  # the descriptor is more shared memory
FREE: Final = 71  # the receiver is done with these slabs
BULK: Final = 72  # holds another frame's kind and the sizes of its large value, whose bytes follow the packet
UNMAPPED: Final = 73  # the receiver had no room for the descriptor of the segment whose index is in `edge`
