"""These are the values that pass between an engine and its stages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

BLOCK_TOKENS = 16
"""The KV cache is handed out, and shared, in blocks of this many tokens."""


class CacheLostError(RuntimeError):
    """A stage did not run the batch before this one, as after a restart. So its cache is not what the engine thinks."""


class Limits(NamedTuple):
    cache_tokens: int
    batch_tokens: int
    """A batch has about this many new tokens at most. A longer prompt goes in chunks, between other tokens."""
    gathered_tokens: int
    """A layer may gather the keys of this many tokens for a batch, padding included."""
    free_padding: int
    """Padding the keys by this many tokens costs less than a further batch would."""


class Batch(NamedTuple):
    """A batch holds a *chunk* of each of its sequences, which is a run of tokens whose keys are not yet cached."""

    number: int
    follows: int | None
    """It relies on the cache as the batch of this number left it."""
    tokens: NDArray[Any]
    """These are the chunks' tokens, one chunk after another."""
    chunks: NDArray[Any]
    """Each has its first position, its count of tokens, and the length of its sequence's prompt."""
    tables: NDArray[Any]
    """Each chunk has the blocks of its sequence so far, in order."""
    blocks: int
    """The cache has this many."""
    is_alone: bool
    """The other stages have no work meanwhile."""


@dataclass(frozen=True)
class Hidden:
    """It carries a batch's hidden states from a stage to the next one's rank 0, and no further.

    Rank 0 passes its arguments to the other ranks through the host, and broadcasts this tensor instead.
    """

    tensor: Any
    has_arrived: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Hidden, (None if self.has_arrived else self.tensor, True)


class History(NamedTuple):
    tokens: NDArray[Any]
    prompt_length: int
    capacity: int
    """The sequence can come to at most this many tokens."""


class Picks(NamedTuple):
    """This tells the last stage which tokens need logits, and what to do with each row of them.

    The first rows are *sampled*. The others are *scored*: their next token is known, because it is in the prompt.
    A *cell* is an index into the flattened logits.
    """

    rows: NDArray[Any]
    """Each is an index into the batch's tokens."""
    settings: NDArray[Any]
    """Each sampled row has its temperature, top_p, top_k, min_p and repetition penalty."""
    seeds: NDArray[Any]
    targets: NDArray[Any]
    """Each scored row has its next token."""
    alternatives: int | None
    """If log probabilities are wanted, each row also gets this many of the likeliest tokens."""
    seen_cells: NDArray[Any]
    """These get the repetition penalty."""
    biased_cells: NDArray[Any]
    biases: NDArray[Any]
    masked_rows: NDArray[Any]
    masks: NDArray[Any]
    """Each has a bit for every token, which is set if that token is allowed."""
    histories: list[History]
    """Each sampled row has one, if the checkpoint has rules that need them."""


class Pick(NamedTuple):
    """The last stage gives one for each row."""

    token: int
    """It is -1 if the logits were NaN or infinite."""
    logprob: float
    alternatives: list[tuple[int, float]]
