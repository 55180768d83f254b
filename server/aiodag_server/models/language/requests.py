"""Holds one request's state in the engine, from its prompt to the items that wait for its reader."""

import asyncio
import random
from array import array
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiodag
from aiodag_server.models.language.answers import Answer
from aiodag_server.models.language.batches import Pick
from aiodag_server.models.language.logprobs import Logprobs
from aiodag_server.models.language.scheduler import Sequence

_OVERFLOWED = "the model's logits are NaN or infinite; its numbers may overflow in this dtype"


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int
    """It is the size of the vocabulary if there is no limit."""
    min_p: float
    repetition_penalty: float
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class LogitsError(RuntimeError):
    """The keys and values that led to such logits may be NaN too, so no other request should share them."""


class Request(Sequence):
    def __init__(
        self,
        prompt: list[int],
        salt: bytes,
        max_tokens: int,
        sampling: Sampling,
        answer: Answer,
        logprobs: Logprobs | None,
        scores_prompt: bool,
    ) -> None:
        super().__init__(prompt, aiodag.priority.get(), salt)
        self.prompt_length, self.capacity = len(prompt), len(prompt) + max_tokens
        self.sampling, self.answer, self.logprobs = sampling, answer, logprobs
        self.unscored = 0 if scores_prompt and len(prompt) > 1 else None
        self.distinct = array("q", set(prompt) if sampling.repetition_penalty != 1 else ())
        """These are its tokens, each once. They are kept only for a repetition penalty."""
        self.items: deque[Any] = deque()
        self.changed = asyncio.Event()
        self.has_ended = self.is_paused = False
        self.error: BaseException | None = None
        self.losses = 0
        """A batch of it has been lost this many times since its last token."""
        self._made: Counter[int] = Counter()
        self._random = random.Random(None if sampling.seed is None else sampling.seed % 2**64)
        self.seed = self._next_seed()
        """It changes only with a new token, so that a batch that is run again draws the same."""

    def _next_seed(self) -> int:
        return (self._random.getrandbits(64) | 1) - 2**63

    def biases(self) -> dict[int, float]:
        sampling, biases = self.sampling, dict(self.sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._made.items():
                biases[token] = biases.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
        return biases

    def on_scored(self, position: int, picks: list[Pick]) -> None:
        """The picks are for the prompt's tokens after the one at `position`."""
        if any(pick.token < 0 for pick in picks):
            raise LogitsError(_OVERFLOWED)
        assert self.logprobs is not None and position == self.unscored
        self.items.append({"logprobs": self.logprobs.describe(picks)})
        self.unscored = position + len(picks) if position + len(picks) < self.prompt_length - 1 else None
        self.changed.set()

    def on_sampled(self, pick: Pick) -> None:
        if (token := pick.token) < 0:
            raise LogitsError(_OVERFLOWED)
        if len(self.tokens) < self.capacity:  # It may have asked for nothing but the scores of its prompt.
            if self.distinct and token not in self._made and token not in self.distinct:
                self.distinct.append(token)
            self.tokens.append(token)
            self._made[token] += 1
            self.seed, self.losses = self._next_seed(), 0
            piece = self.answer.add(token)
            if self.logprobs is not None:
                self.items.append({"text": piece, "logprobs": self.logprobs.describe([pick])})
            elif piece:
                self.items.append(piece)
        if self.answer.is_complete or len(self.tokens) == self.capacity:
            self.finish()
        self.changed.set()

    def finish(self) -> None:
        self.items += self.answer.finish()
        counts = {"prompt_tokens": self.prompt_length, "completion_tokens": len(self.tokens) - self.prompt_length}
        self.items.append({"finish_reason": self.answer.finish_reason} | counts)
        self.has_ended = True

    def fail(self, error: BaseException) -> None:
        self.has_ended, self.error = True, error
        self.changed.set()
