"""Picks the next tokens of a whole batch from its logits. Only the last step waits for the device."""

from typing import Any

import numpy
import torch

from aiodag_server.models.language.attention import to_device
from aiodag_server.models.language.batches import Pick, Picks
from aiodag_server.models.language.rules import logits_processors

_GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Sampler:
    def __init__(self, rules: Any, vocabulary: int, device: str) -> None:
        """`rules` is the model's generation config."""
        self._rules, self._device = rules, device
        self._keys = to_device(numpy.random.default_rng(0).integers(-(2**63), 2**63, vocabulary), device)
        self._bits = to_device(1 << numpy.arange(8, dtype=numpy.uint8), device)

    def __call__(self, logits: torch.Tensor, picks: Picks) -> list[Pick]:
        """It writes to `logits`. Log probabilities are the model's own, before any setting has changed them."""
        logprobs = None if picks.alternatives is None else logits.log_softmax(1)
        sampled = logits[: len(picks.settings)]
        tokens = self._choose(sampled, picks) if len(sampled) else torch.zeros(0, dtype=torch.long, device=self._device)
        if logprobs is None:
            return [Pick(token, 0.0, []) for token in tokens.tolist()]
        tokens = torch.cat([tokens, to_device(picks.targets, self._device)])[:, None]
        count = min(picks.alternatives or 0, logits.shape[1])
        own, (values, others) = logprobs.gather(1, tokens.clamp(min=0)), logprobs.topk(count)
        # One tensor, so that there is one transfer. A float holds every token's number exactly.
        columns = [tokens.masked_fill(own.isnan(), -1), own, others, values]
        rows = torch.cat([each.float() for each in columns], 1).clamp_(min=_LEAST_LOGPROB).tolist()
        return [
            Pick(int(row[0]), row[1], list(zip(map(int, row[2 : 2 + count]), row[2 + count :], strict=True)))
            for row in rows
        ]

    def _choose(self, logits: torch.Tensor, picks: Picks) -> torch.Tensor:
        self._penalize(logits, picks)
        if len(picks.masked_rows):
            rows, masks = to_device(picks.masked_rows, self._device), to_device(picks.masks, self._device)
            is_barred = ((masks[:, :, None] & self._bits) == 0).flatten(1)[:, : logits.shape[1]]
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(is_barred, -torch.inf))
        if (is_random := picks.settings[:, 0] >= _GREEDY_BELOW).any():
            rows = to_device(numpy.flatnonzero(is_random), self._device)
            narrowed = self._narrowed(logits.index_select(0, rows), picks.settings[is_random])
            logits.index_copy_(0, rows, narrowed.add_(self._gumbel_noise(picks.seeds[is_random])))
        # A NaN counts as the largest, so the answer would be one token over and over.
        best, tokens = logits.max(1)
        return tokens.masked_fill_(~best.isfinite(), -1)

    def _penalize(self, logits: torch.Tensor, picks: Picks) -> None:
        for row, history in enumerate(picks.histories):
            tokens = to_device(history.tokens, self._device)[None]
            prompt, penalty = tokens[:, : history.prompt_length], float(picks.settings[row, 4])
            for process in logits_processors(self._rules, prompt, history.capacity, penalty):
                logits[row] = process(tokens, logits[row, None])[0]
        flat = logits.view(-1)
        if len(picks.seen_cells):
            cells = to_device(picks.seen_cells, self._device)
            penalties = to_device(picks.settings[picks.seen_cells // logits.shape[1], 4], self._device)
            seen = flat.index_select(0, cells)
            flat.index_copy_(0, cells, torch.where(seen < 0, seen * penalties, seen / penalties))
        if len(picks.biased_cells):
            flat.index_add_(0, to_device(picks.biased_cells, self._device), to_device(picks.biases, self._device))

    def _narrowed(self, logits: torch.Tensor, settings: Any) -> torch.Tensor:
        """Apply the temperature, top_k, top_p and min_p, in that order, as transformers does."""
        temperature, top_p, top_k, min_p, _ = to_device(settings, self._device).T[:, :, None]
        logits /= temperature
        vocabulary = logits.shape[1]
        if (is_cut := (settings[:, 1] < 1) | (settings[:, 2] < vocabulary)).any():
            ranked = logits.topk(int(settings[is_cut, 2].max())).values
            is_out = torch.arange(ranked.shape[1], device=self._device) >= top_k
            chances = ranked.masked_fill(is_out, -torch.inf).softmax(1)
            # A token is out once those above it make up top_p, so the best one never is.
            is_out[:, 1:] |= (chances.cumsum(1)[:, :-1] >= top_p) & (top_p < 1)
            least = ranked.masked_fill_(is_out, torch.inf).amin(1, keepdim=True)
            logits.masked_fill_((logits < least) & to_device(is_cut, self._device)[:, None], -torch.inf)
        if settings[:, 3].any():
            logits.masked_fill_(logits < logits.amax(1, keepdim=True) + min_p.log(), -torch.inf)
        return logits

    def _gumbel_noise(self, seeds: Any) -> torch.Tensor:
        """With this added, each token is the largest with its own probability.

        Each token has a random key, and its product with a row's odd seed wraps around to a uniform number. So a row's
        noise depends on its seed alone, as with a generator for each row, but one operation serves all rows.
        """
        uniform = (to_device(seeds, self._device)[:, None] * self._keys).float().abs_().mul_(2.0**-63)
        return uniform.clamp_(2.0**-63, 1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()
