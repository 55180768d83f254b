"""What an actor tells the caller about its transfers and collectives, from any thread.

An operation is offered only once its tensor is complete. If it were offered when its kernels are queued, its turn
would come too early, and the courier would wait for that tensor while later ones that are ready stand behind it.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
from collections.abc import Callable

from aiodag.channels.frames import Frame
from aiodag.channels.link import packet
from aiodag.tensors.lanes import Completion

_OnError = Callable[[Exception], None]


class Outbox:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.Lock()
        self._waiting: queue.SimpleQueue[tuple[Completion, Frame, _OnError] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def tell(self, frame: Frame) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(packet([frame]))

    def tell_after(self, completion: Completion, frame: Frame, on_error: _OnError) -> None:
        """On the actor's thread. Frames that wait for the GPU keep their order."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._follow_events, name="aiodag events", daemon=True)
            self._thread.start()
        self._waiting.put((completion, frame, on_error))

    def _follow_events(self) -> None:
        for completion, frame, on_error in iter(self._waiting.get, None):
            try:
                completion()
            except Exception as error:
                on_error(error)
            else:
                self.tell(frame)
            del on_error  # It would keep a closed graph's port alive.

    def close(self) -> None:
        """The thread is not joined, because a kernel may run for any time."""
        self._waiting.put(None)
