"""Each control message is a tagged struct. One that the receiver does not expect closes the link.

A message that is sent with a call number gets a Reply with that number. Python objects, such as a program or an
exception, do not go into fields. They travel pickled, as the message's attachment.
"""

import functools
import operator
from collections.abc import Callable

import msgspec


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Reply(Message):
    """The attachment is the result, or else the exception."""

    has_failed: bool = False


# From the controller to a worker's control thread.


class Hello(Message):
    """This is the first message. The reply is the worker's protocol version, so these two must never change."""


class RankSetup(msgspec.Struct):
    rank: int
    size: int
    store: tuple[str, int]
    """Rank 0 serves the process group's store here."""
    address: str
    is_local: bool
    """It is true if the ranks can never have a peer on another host."""
    tickets: list[int]
    """Rank 0 gets the store's listener, and a socket to each other rank. Those get a socket to rank 0."""


class Build(Message):
    """Construct the actor from the attached blueprint. The reply is the process's id."""

    name: str
    ranks: RankSetup | None
    health_interval: float


class Stop(Message):
    """The reply comes from the actor's thread, so it shows that no `def` is running."""


class SocketStep(Message):
    """This is a step in making a socket. The worker keeps the socket under the ticket until it is used or discarded."""

    ticket: int


class TakeSocket(SocketStep):
    """The socket's descriptor comes with this message."""


class Listen(SocketStep):
    """Accept one connection, on TCP or else on a Unix socket. The reply is the address and the token."""

    host: str | None


class Connect(SocketStep):
    """Connect to the attached address, with its token."""


class ListenForStore(SocketStep):
    """Open a listener for a process group's store. The reply is its port."""

    host: str


class AddPeer(SocketStep):
    """The socket leads to this worker or client."""

    peer: int


class StartCommunication(SocketStep):
    """Start the communication thread, which reads its orders from the socket. The reply is the actor's GPU."""


class StartClient(SocketStep):
    """The actor holds graphs. The socket is for their client, and leads to the controller."""


class DiscardSocket(SocketStep):
    pass


class RemovePeer(Message):
    """The peer is dead, even if a child of it holds its link open."""

    peer: int


class Install(Message):
    """Load the attached program."""

    deployment: int
    call_timeout: float | None


class Uninstall(Message):
    deployment: int


class FormGroups(Message):
    """Form the process groups of the attached placement."""

    deployment: int
    epoch: int


class Halt(Message):
    """Launch and deliver no more tensors of this epoch."""

    epoch: int


class AbortGroups(Message):
    epoch: int


class Probe(Message):
    """The reply is the worker's Status, which also says how far these requests have got."""

    deployment: int
    requests: set[int]


class CollectMetrics(Message):
    """The reply lists the metric families in the actor's Prometheus registry."""


class Record(Message):
    """Start or stop keeping the times of calls. The reply to a stop lists them."""

    is_on: bool


# From the controller to a worker's communication thread.


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]
    dtype: str
    device: str

    def __str__(self) -> str:
        return f"shape {self.shape} of {self.dtype} on {self.device}"


class Verdict(Message):
    """It answers an Arrive or an OfferTransfer. A barrier's takes the data link, to the coroutine that waits."""

    ticket: int
    is_skipped: bool = False
    tensor: TensorSpec | None = None
    error: str | None = None
    epoch: int = 0


class Receive(Message):
    """Tensors are being sent along this edge. The attachment is the tensor transport's header."""

    epoch: int
    edge: int


class WarmUp(Message):
    """Have the NCCL groups connect."""

    epoch: int


class Drain(Message):
    """The reply says that all earlier orders have been carried out."""


class TryCudaIpc(Message):
    """Read the GPU memory with this handle. Without a handle, share some memory and reply with its handle."""

    handle: bytes | None = None


class FreeShared(Message):
    """No worker reads the GPU memory that was shared in this epoch any more."""

    epoch: int


# From a worker to the controller.


class Fatal(Message):
    """The worker cannot go on."""

    cause: str


class Unhealthy(Message):
    """The actor's `check_health` has raised. The worker goes on with the requests that it has."""

    cause: str


class Heartbeat(Message):
    """A long call has ended. Calls that hold the GIL, one after another, can keep a probe from being answered."""


class PeerLost(Message):
    """The link to this peer is closed, or its host has stopped answering."""

    peer: int


class Span(Message):
    """A call of a traced request has ended. The driver makes the span, so that actors need no SDK."""

    parent: bytes
    node: str
    start_ns: int
    end_ns: int
    wait_seconds: float
    batch_size: int | None
    error: str | None


class DeploymentReport(Message):
    """This is a message for one deployment. The controller drops it if that has been closed."""

    deployment: int


class Arrive(DeploymentReport):
    """A call waits at a rendezvous, which is a collective op or a barrier."""

    request: int
    ticket: int
    where: int | list[tuple[tuple[str, int, int] | None, str]]
    """This is the call's number or, for `aiodag.barrier`, the origin and the name of each actor."""
    timeout: float | None = None
    is_skipped: bool = False
    tensor: TensorSpec | None = None


class Withdraw(DeploymentReport):
    request: int
    ticket: int


class OfferTransfer(DeploymentReport):
    """Tensors are ready to be sent along this edge. The attachment is the tensor transport's header."""

    epoch: int
    edge: int
    ticket: int


class GroupsBroken(DeploymentReport):
    epoch: int
    cause: str


# From the controller to a client. One in another process also takes the socket steps, and RemovePeer.


class Notice(Message):
    deployment: int


class Membership(Notice):
    workers: list[list[int]]
    """These workers take new requests. They are listed by place."""
    epoch: int | None
    """It is None while the graph's process groups cannot be used."""
    deaths: dict[int, str]
    outage: str | None
    """If nobody should wait for the graph to be ready, this says why."""
    asleep: list[int]
    """These places have been scaled to zero, and a request starts them."""


class GroupsAborted(Notice):
    cause: str


class Watch(Notice):
    """A call of this attempt has come to a rendezvous. Send Forget once the attempt has ended."""

    attempt: int


class FailAttempt(Notice):
    """Its ranks disagree about their tensors."""

    attempt: int
    cause: str


class Vacate(Notice):
    """The reply says that no request or sequence of the client's is left on this worker."""

    worker: int


# From a client in another process to the controller.


class Welcome(Message):
    """The reply is the client's peer id, and the first of its requests' ids."""


class Deploy(Message):
    """Make a deployment of the graph that has this prefix within the offer. The reply is its number."""

    offer: str
    prefix: str


class Forward(Message):
    """Call this method of the Dag that stands behind the offer, with the attached arguments."""

    offer: str
    method: str


class ClientReport(Message):
    deployment: int


class Open(ClientReport):
    """The reply says that the deployment takes requests."""


class Close(ClientReport):
    pass


class Forget(ClientReport):
    attempt: int


class WakeActors(ClientReport):
    """A request waits for a place that is asleep."""


class Load(ClientReport):
    """A client sends this five times a second while it has requests."""

    requests: int
    """This many are running or waiting."""
    sent_bytes: dict[int, int]
    held_back: dict[int, tuple[float, int]]
    slow: list[tuple[int, int | str, float, list[int], bool, int]]
    """Each is a SlowRequest, with its age in the place of its time."""


# On data links, in order with the frames.


class Ping(Message):
    """A client asks how long the worker's queue is. The Pong comes once the calls that are ready now have started."""

    deployment: int
    latest: int
    """This is the last attempt that the client has routed through the worker, or 0."""


class Pong(Message):
    deployment: int
    backlog: int
    """This many calls waited for the actor, beyond the short queue that is worth having."""
    has_skipped: bool
    """It is true if the worker has ever skipped a call of this graph."""


class DropStates(Message):
    """The sequence has ended."""

    deployment: int
    sequence: int


class TensorReport(Message):
    """This is a message for the other end of an edge that has a tensor transport."""

    deployment: int
    epoch: int
    edge: int


class TensorsSent(TensorReport):
    """These buffers of the frame before it take the tensor transport. None means that sending them failed."""

    positions: list[int] | None


class Copied(TensorReport):
    """The receiver is done with a value in this segment of shared GPU memory."""

    segment: int


class RankOutcome(Message):
    """A rank has ended a call. If it raised, this says what and where. From rank 0, it says that all ranks did."""

    summary: str | None = None
    lines: str | None = None


class MemoryReport(Message):
    """This is a message about a link's shared memory, which the link handles itself."""


class OfferRing(MemoryReport):
    """A ring's descriptor comes with this message. Its sender would read frames from that ring."""


class UseRing(MemoryReport):
    """This is the last frame on the socket. All later ones take the ring that was offered."""


class AddSegment(MemoryReport):
    """The segment's descriptor comes with this message."""

    segment: int
    slab_size: int


class FreeSlab(MemoryReport):
    segment: int
    start: int


class RetireSegment(MemoryReport):
    """The receiver of a segment's slabs wants no more of them."""

    segment: int


class DropSegment(MemoryReport):
    """The sender of a segment's slabs will send no more of them."""

    segment: int


def _concrete(kind: type[Message]) -> list[type[Message]]:
    return [leaf for each in kind.__subclasses__() for leaf in _concrete(each)] or [kind]


encode: Callable[[Message], bytes] = msgspec.msgpack.encode
decode: Callable[[bytes], Message] = msgspec.msgpack.Decoder(functools.reduce(operator.or_, _concrete(Message))).decode
