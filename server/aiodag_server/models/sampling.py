"""Picks the next token from logits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class Sampler:
    """One sequence's choices. It has a generator of its own, so other requests do not disturb a seed."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], device: str) -> None:
        self._sampling = sampling
        self._prompt = set(prompt)
        self._picked: Counter[int] = Counter()
        self._generator = torch.Generator(device)
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def pick(self, logits: torch.Tensor) -> int:
        self._penalize(logits)
        self._picked[token := self._draw(logits)] += 1
        return token

    def _penalize(self, logits: torch.Tensor) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.tensor([*self._prompt.union(self._picked)], device=logits.device)
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self._picked and (sampling.presence_penalty or sampling.frequency_penalty):
            picked, counts = torch.tensor([*self._picked.items()], device=logits.device).T
            logits[picked] -= sampling.presence_penalty + sampling.frequency_penalty * counts

    def _draw(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        chances = (logits / sampling.temperature).softmax(-1)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            # A token is out once those above it make up top_p, so the best one never is.
            chances[order[1:][ranked.cumsum(-1)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
