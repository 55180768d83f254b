"""Makes a language model with random bfloat16 weights, without a network. Each token is a word, such as `w17`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def save_random_model(folder: Path, device: str, **sizes: Any) -> Any:
    """Gives the model, on `device`. It has no end token, so it always makes as many as it is asked for."""
    config = AutoConfig.for_model("llama", bos_token_id=None, eos_token_id=None, **sizes)
    backend = Tokenizer(models.WordLevel({text_of([token]): token for token in range(config.vocab_size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    return model


def text_of(tokens: Iterable[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def tokens_of(text: str) -> list[int]:
    return [int(word[1:]) for word in text.split()]
