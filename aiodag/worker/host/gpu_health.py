"""Ends an actor whose CUDA context is dead, so that it is restarted.

After a device-side assert or an illegal access, every CUDA call of the process fails, and only a new process helps.
"""

import logging
import os
import sys

from aiodag.protocol.messages import Fatal
from aiodag.serialization.failures import summarize
from aiodag.transport.link import Link
from aiodag.transport.reactor import Reactor

_FLUSH_SECONDS = 2.0


def current_device() -> int | None:
    """Gives this thread's GPU, or None if the process has not used CUDA."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda is not None and cuda.is_initialized() else None


def exit_if_context_is_dead(reactor: Reactor, control: Link) -> None:
    """Call it on the actor's thread after any error. A CUDA error may come wrapped in another, or from any library."""
    if (cause := _context_error()) is not None:
        logging.getLogger("aiodag").error("the actor exits, because its CUDA context is dead: %s", cause)
        reactor.flush()
        control.tell(Fatal(f"its CUDA context is dead ({cause})"))
        control.finish(_FLUSH_SECONDS)
        os._exit(1)  # Clean-up code would call CUDA too.


def _context_error() -> str | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    try:
        cuda.current_stream().query()  # It does not wait, and raises only the errors that stay.
    except RuntimeError as error:
        # While a thread captures a CUDA graph, a healthy context refuses the question.
        return None if "captur" in str(error) else summarize(error).partition("\n")[0]
    return None
