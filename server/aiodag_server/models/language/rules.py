"""A checkpoint's generation config sets rules for decoding. Each setting is followed, or the model is refused."""

from pathlib import Path
from typing import Any

import torch
import transformers

import aiodag

_UNSUPPORTED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "token_healing": False,
    "stop_strings": None,
    "watermarking_config": None,
}
"""Each is listed with the value that changes nothing."""


def read_rules(folder: Path) -> Any:
    """Return a GenerationConfig."""
    if (folder / "generation_config.json").is_file():
        rules = transformers.GenerationConfig.from_pretrained(folder)
    else:
        # From the file, because a loaded model config has dropped these settings.
        rules = transformers.GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)
    for name, neutral in _UNSUPPORTED.items():
        if (value := getattr(rules, name, None)) not in (None, neutral):
            raise aiodag.GraphError(f"{folder} is not supported: its generation config sets {name} to {value!r}")
    try:
        _probe(rules, rules.repetition_penalty or 1)
    except (TypeError, ValueError) as error:
        raise aiodag.GraphError(f"the generation config in {folder} is not valid: {error}") from None
    return rules


def _probe(rules: Any, penalty: float) -> list[Any]:
    return logits_processors(rules, torch.zeros((1, 1), dtype=torch.long), 2, penalty)


def needs_histories(rules: Any) -> bool:
    """Say whether it has rules besides a repetition penalty. transformers applies those, to one sequence at a time."""
    return bool(_probe(rules, 1))


def end_tokens(rules: Any) -> list[int]:
    ends = rules.eos_token_id
    return [] if ends is None else ends if isinstance(ends, list) else [ends]


def logits_processors(rules: Any, prompt: torch.Tensor, capacity: int, repetition_penalty: float) -> list[Any]:
    """Return the processors that transformers' `generate` would apply to this prompt alone, in the same order."""
    length, device, ends = prompt.shape[1], prompt.device, end_tokens(rules)
    shortest = rules.min_length if rules.min_new_tokens is None else length + rules.min_new_tokens
    first = length + (length == 1 and rules.forced_bos_token_id is not None)
    processors = []

    def add(kind: str, setting: Any, *arguments: Any, neutral: Any = None) -> None:
        if setting not in (None, neutral):
            processors.append(getattr(transformers, kind)(setting, *arguments))

    add("SequenceBiasLogitsProcessor", rules.sequence_bias)
    add("EncoderRepetitionPenaltyLogitsProcessor", rules.encoder_repetition_penalty, prompt, neutral=1)
    add("RepetitionPenaltyLogitsProcessor", float(repetition_penalty), neutral=1)
    add("NoRepeatNGramLogitsProcessor", rules.no_repeat_ngram_size, neutral=0)
    add("EncoderNoRepeatNGramLogitsProcessor", rules.encoder_no_repeat_ngram_size, prompt, neutral=0)
    add("NoBadWordsLogitsProcessor", rules.bad_words_ids, ends or None)
    add("MinLengthLogitsProcessor", shortest if ends else None, ends, device, neutral=0)
    add("ForcedBOSTokenLogitsProcessor", rules.forced_bos_token_id)
    if rules.forced_eos_token_id is not None:
        add("ForcedEOSTokenLogitsProcessor", capacity, rules.forced_eos_token_id, device)
    if rules.remove_invalid_values:
        processors.append(transformers.InfNanRemoveLogitsProcessor())
    add("ExponentialDecayLengthPenalty", rules.exponential_decay_length_penalty, ends, length)
    add("SuppressTokensLogitsProcessor", rules.suppress_tokens, device)
    add("SuppressTokensAtBeginLogitsProcessor", rules.begin_suppress_tokens, first, device)
    return processors
