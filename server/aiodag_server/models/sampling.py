"""Picks the next token from logits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aiodag_server.models.rules import logits_processors

_GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits."""
_OVERFLOWED = "the model's logits are NaN or infinite; its numbers may overflow in this dtype"


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int | None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Sampler:
    """A sampler chooses one sequence's tokens. It has its own generator, so other requests do not disturb a seed."""

    def __init__(self, sampling: Sampling, rules: Any, prompt: Sequence[int], capacity: int, device: str) -> None:
        """`rules` is the model's generation config, and `capacity` the most tokens that the sequence can come to."""
        self._sampling = sampling
        self._tokens = torch.zeros((1, capacity), dtype=torch.long, device=device)
        self._length = len(prompt)
        self._tokens[0, : self._length] = torch.tensor(prompt)
        self._processors = logits_processors(rules, self._tokens[:, : self._length], capacity)
        self._picked: Counter[int] = Counter()
        self._generator = torch.Generator(device)
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def pick(self, logits: torch.Tensor) -> int:
        for process in self._processors:
            logits = process(self._tokens[:, : self._length], logits[None])[0]
        self._penalize(logits)
        self._picked[token := self._draw(logits)] += 1
        if self._processors:
            self._tokens[0, self._length] = token
            self._length += 1
        return token

    def _penalize(self, logits: torch.Tensor) -> None:
        sampling = self._sampling
        if self._picked and (sampling.presence_penalty or sampling.frequency_penalty):
            picked, counts = torch.tensor([*self._picked.items()], device=logits.device).T
            logits[picked] -= sampling.presence_penalty + sampling.frequency_penalty * counts

    def _draw(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature < _GREEDY_BELOW:
            best, token = logits.max(-1)
            if best.isnan():  # It counts as the largest, so the answer would be one token over and over.
                raise RuntimeError(_OVERFLOWED)
            return int(token)
        chances = (logits / sampling.temperature).softmax(-1)
        # On a GPU `multinomial` would assert, which no request survives. An infinite logit gives NaN here too.
        if chances.isnan().any():
            raise RuntimeError(_OVERFLOWED)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            # A token is out once those above it make up top_p, so the best one never is.
            chances[order[1:][ranked.cumsum(-1)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
