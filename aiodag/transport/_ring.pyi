from _typeshed import ReadableBuffer, WriteableBuffer

HEADER_BYTES: int

class Ring:
    """This is one end of a ring. Use it either to write or to read. A damaged header raises ValueError."""

    def __new__(cls, memory: WriteableBuffer, /) -> Ring:
        """The memory holds the header, and then a power of two of bytes."""

    def write(self, data: ReadableBuffer, /) -> int:
        """Gives the number of bytes that fitted. Raises BrokenPipeError after `interrupt`, and in a forked child."""

    def must_wake_reader(self) -> bool:
        """Call it after writing. It gives True once for each time that the reader has announced its sleep."""

    def wait_for_room(self) -> None:
        """Blocks, without the GIL, until a byte would fit."""

    def interrupt(self) -> None:
        """Ends all writing and waiting at this end. Any thread may call it."""

    def read(self) -> bytes:
        """Takes all that has been written."""

def next_readable(rings: list[Ring], start: int, /) -> int:
    """Gives the index of the first ring from `start` on that has bytes or is damaged, or else -1."""

def announce_sleep(rings: list[Ring], /) -> int:
    """Asks the writers for a wake-up, and then does what `next_readable` does. Sleep only if it gives -1."""

def announce_waking(rings: list[Ring], /) -> int:
    """Spares the writers their wake-ups."""

def yield_core() -> None:
    """Lets another process have the core, and another thread the GIL."""
