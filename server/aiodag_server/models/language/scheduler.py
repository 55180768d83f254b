"""Decides which tokens of which sequences make the next batch. It does no I/O.

A sequence is *running* while it holds blocks, and *waiting* otherwise. It holds blocks only for the tokens that it has.
When one needs a block and none is free, the least urgent and newest is *preempted*: it waits again, and later computes
whatever the cache no longer has.

Every stage runs the batches in their order, or fails them. So the cache counts as written as soon as a batch is
scheduled, and a block can be shared, or given to another sequence, while that batch is still on its way.
"""

import bisect
import hashlib
import itertools
import math
from array import array
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from aiodag_server.models.language.batches import BLOCK_TOKENS, Limits
from aiodag_server.models.language.block_allocator import BlockAllocator

_MOST_SEQUENCES = 256
"""A batch has this many at most, because each needs a row of logits."""


class Sequence:
    def __init__(self, prompt: Iterable[int], priority: int = 0, salt: bytes = b"") -> None:
        """Sequences share blocks only if they have the same `salt`."""
        self.tokens = array("q", prompt)
        self.priority = priority
        self.unscored: int | None = None
        """The logits of the prompt are wanted from this position on, so the cache cannot stand in for those tokens."""
        self.blocks = array("q")
        self.computed = 0
        """This many tokens are in the cache, or on their way there."""
        self.in_flight = 0
        """This many of its chunks are on their way."""
        self.arrival = self.turn = 0
        self._salt = salt
        self._digests: list[bytes] = []

    def digests(self, count: int) -> list[bytes]:
        """Return the digests of the full blocks within its first `count` tokens."""
        digests, blocks = self._digests, count // BLOCK_TOKENS
        for start in range(len(digests) * BLOCK_TOKENS, blocks * BLOCK_TOKENS, BLOCK_TOKENS):
            before = digests[-1] if digests else self._salt
            digests.append(hashlib.sha256(before + self.tokens[start : start + BLOCK_TOKENS].tobytes()).digest())
        return digests[:blocks]

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed


Kind = TypeVar("Kind", bound=Sequence)


class Chunk(NamedTuple, Generic[Kind]):
    sequence: Kind
    start: int
    end: int
    is_last: bool
    """It ends at the sequence's last token, so the next one is sampled."""


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.arrival


def blocks_for(tokens: int) -> int:
    return math.ceil(tokens / BLOCK_TOKENS)


class _Draft(Generic[Kind]):
    """A draft is a batch that is being filled."""

    def __init__(self, limits: Limits, decodes: int) -> None:
        self.chunks: dict[Kind, Chunk[Kind]] = {}
        self.decodes_left = decodes
        self.prefill_left = max(limits.batch_tokens - decodes, math.ceil(limits.batch_tokens / 4))
        self._limits = limits
        self._longest = self._total = 0

    def end_for(self, start: int, length: int) -> int | None:
        """Return where a sequence's chunk would end, or None if the batch has no room for it."""
        end = min(length, start + max(1, self.prefill_left))
        # Attention pads the keys of all to the longest. So very unlike lengths take turns in batches of their own.
        padded, total = (len(self.chunks) + 1) * max(self._longest, end), self._total + end
        is_dense = padded <= min(self._limits.gathered_tokens, total + total // 2 + self._limits.free_padding)
        return end if not self.chunks or (is_dense and len(self.chunks) < _MOST_SEQUENCES) else None

    def add(self, sequence: Kind, end: int, is_decode: bool) -> None:
        self.chunks[sequence] = Chunk(sequence, sequence.computed, end, end == len(sequence.tokens))
        self._longest, self._total = max(self._longest, end), self._total + end
        if is_decode:
            self.decodes_left -= 1
        else:
            self.prefill_left -= end - sequence.computed


class Scheduler(Generic[Kind]):
    def __init__(self, limits: Limits, stages: int) -> None:
        self.allocator = BlockAllocator(blocks_for(limits.cache_tokens))
        self.running: dict[Kind, None] = {}
        self.waiting: list[Kind] = []
        """They are sorted by their priority, and then by their arrival."""
        self.preemptions = self.reused_tokens = 0
        self.limits = limits
        self._stages = stages
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: Kind) -> None:
        """All the tokens that it can come to must fit the cache. One that comes back keeps its place."""
        sequence.turn = sequence.arrival = sequence.arrival or next(self._clock)
        bisect.insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Kind) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self.allocator.release(sequence.blocks)
            sequence.blocks, sequence.computed = array("q"), 0
        elif self.waiting[(at := bisect.bisect_left(self.waiting, _rank(sequence), key=_rank)) : at + 1] == [sequence]:
            del self.waiting[at]

    def forget_cache(self) -> None:
        """Every sequence starts from its first token again. No batch may be on its way."""
        for sequence in list(self.running):
            self.remove(sequence)
            self.add(sequence)
        self.allocator = BlockAllocator(self.allocator.total)

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, because its logits are needed.
        reusable = len(sequence.tokens) - 1 if sequence.unscored is None else sequence.unscored
        return self.allocator.find(sequence.digests(reusable))

    def schedule(self) -> list[Chunk[Kind]]:
        """Return the next batch, which is empty if nothing can run. Call `complete` when its result is in."""
        ready = [each for each in self.running if each.remaining]
        # The decoding sequences are shared among as many batches as there are stages, so that all of them work.
        share = math.ceil(len(self.running) / self._stages)
        draft: _Draft[Kind] = _Draft(self.limits, min(share, sum(each.remaining == 1 for each in ready)))
        # Prompts are computed one after another, so that the first is answered soon and the next can share its blocks.
        prefilling = min((each.priority for each in ready if each.remaining > 1), default=math.inf)
        newcomers = [each for each in self.waiting[:_MOST_SEQUENCES] if each.priority < prefilling]
        for sequence in sorted(ready + newcomers, key=lambda each: (each.priority, each.turn)):
            if sequence in self.running:
                self._continue(sequence, draft)
            elif sequence is self.waiting[0] and sequence.priority < prefilling:
                self._admit(sequence, draft)
        return list(draft.chunks.values())

    def complete(self, chunks: Iterable[Chunk[Kind]]) -> None:
        for chunk in chunks:
            chunk.sequence.in_flight -= 1

    def _continue(self, sequence: Kind, draft: _Draft[Kind]) -> None:
        is_decode = sequence.remaining == 1
        if (draft.decodes_left if is_decode else draft.prefill_left) <= 0:
            return
        if (end := draft.end_for(sequence.computed, len(sequence.tokens))) is None:
            return
        if len(sequence.blocks) < blocks_for(end):
            while (blocks := self.allocator.take(1)) is None:
                if not self._preempt(_rank(sequence), draft):
                    return
            sequence.blocks.extend(blocks)
        self._run(sequence, end, draft, is_decode)

    def _admit(self, sequence: Kind, draft: _Draft[Kind]) -> None:
        # One that was preempted may still have a token coming.
        if sequence.in_flight or draft.prefill_left <= 0:
            return
        shared = self.cached_prefix(sequence)
        if (end := draft.end_for(len(shared) * BLOCK_TOKENS, len(sequence.tokens))) is None:
            return
        while (blocks := self.allocator.take(blocks_for(len(sequence.tokens)), shared)) is None:
            if not self._preempt((sequence.priority, math.inf), draft):
                return
        del self.waiting[0]
        self.running[sequence] = None
        sequence.blocks, sequence.computed = array("q", blocks), len(shared) * BLOCK_TOKENS
        self.reused_tokens += sequence.computed
        self._run(sequence, end, draft, is_decode=False)

    def _preempt(self, above: tuple[int, float], draft: _Draft[Kind]) -> bool:
        """Free the blocks of the last sequence that ranks behind `above`. Return False if there is none."""
        victim = max((each for each in self.running if each not in draft.chunks), key=_rank, default=None)
        if victim is None or _rank(victim) <= above:
            return False
        self.remove(victim)
        self.add(victim)
        self.preemptions += 1
        return True

    def _run(self, sequence: Kind, end: int, draft: _Draft[Kind], is_decode: bool) -> None:
        draft.add(sequence, end, is_decode)
        if (first := sequence.computed // BLOCK_TOKENS) < end // BLOCK_TOKENS:
            for block, digest in zip(sequence.blocks[first:], sequence.digests(end)[first:], strict=False):
                self.allocator.publish(block, digest)
        sequence.computed, sequence.turn = end, next(self._clock)
        sequence.in_flight += 1
