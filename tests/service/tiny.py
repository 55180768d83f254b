"""Random language models with a token for each letter, made without a network."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast


def tiny_model(folder, layout, **settings):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Most tokens are pairs of letters, so that random text is mostly whole characters.
    words = [*sorted(alphabet), *(a + b for a in string.ascii_letters for b in string.ascii_letters), "<|endoftext|>"]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=words[-1]).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        layout, vocab_size=len(words), num_hidden_layers=4, head_dim=8, initializer_range=0.5, **sizes, **settings
    )
    config.eos_token_id = len(words) - 1
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder, max_shard_size="400KB")
    return model, AutoTokenizer.from_pretrained(folder)
