"""Hands out the blocks of the KV cache, and remembers what the full ones hold so that sequences can share them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockAllocator:
    """A block that nobody holds keeps its contents until its room is needed. The longest unused one goes first.

    A *digest* stands for a block's tokens together with all the tokens before them.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: dict[int, int] = {}
        self._untouched = 0
        """No block from this one on has been used. On a CPU they take no memory until then."""
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest start of `digests` that is cached."""
        found = []
        for digest in digests:
            if (block := self._blocks.get(digest)) is None:
                break
            found.append(block)
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Return `count` blocks that begin with `shared`, or None if there is no room."""
        if self.used + count - sum(block in self._holders for block in shared) > self.total:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._spare() for _ in range(count - len(shared)))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def _spare(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.total:
            self._untouched += 1
            return self._untouched - 1
        block = self._idle.popitem(last=False)[0]
        del self._blocks[self._digests.pop(block)]
        return block

    def publish(self, block: int, digest: bytes) -> None:
        if self._blocks.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        # From the end, so that a prefix outlasts what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._digests:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def forget(self, digests: Iterable[bytes]) -> None:
        """Nothing finds their blocks from now on."""
        for digest in digests:
            if (block := self._blocks.pop(digest, None)) is not None:
                del self._digests[block]
                if block in self._idle:
                    del self._idle[block]
                    self._empty.append(block)
