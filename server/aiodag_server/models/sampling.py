"""Picks the next token from logits."""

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


class Sampler:
    """One sequence's choices. It has a generator of its own, so other requests do not disturb a seed."""

    def __init__(self, sampling: Sampling, device: str) -> None:
        self._sampling = sampling
        self._seen: set[int] = set()
        self._generator = torch.Generator(device)
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed % 2**64)

    def pick(self, logits: torch.Tensor, new_tokens: list[int]) -> int:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            self._seen.update(new_tokens)
            seen = torch.tensor(list(self._seen), device=logits.device)
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if sampling.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        chances = (logits / sampling.temperature).softmax(-1)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            # A token is out once those above it make up top_p, so the best one never is.
            chances[order[1:][ranked.cumsum(-1)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
