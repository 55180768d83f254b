"""Random models with a token for each letter, made without a network."""

import asyncio
import functools
import json
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

# Most tokens are pairs of letters, so that random text is mostly whole characters.
_PAIRS = [a + b for a in string.ascii_letters for b in string.ascii_lowercase]
WORDS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *_PAIRS, "<|endoftext|>"]
END = len(WORDS) - 1


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """For the modules that import it. On cores that other tests use too, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(before)


@functools.cache
def tiny_tokenizer():
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(WORDS)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=WORDS[END], pad_token=WORDS[END])


def tiny_config(layout, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "num_hidden_layers": 4, "head_dim": 8, "initializer_range": 0.5}
    return AutoConfig.for_model(layout, eos_token_id=END, **sizes | settings)


def tiny_model(folder, layout="llama", seed=0, **settings):
    """Saves a language model in shards."""
    tiny_tokenizer().save_pretrained(folder)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(layout, **settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "norm.weight")):  # They start as zeros and ones, which would hide a wrong use.
            parameter.data += torch.randn_like(parameter) / 4
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder, max_shard_size="220KB")
    return model


def amend(path, **settings):
    """Sets keys in a JSON file."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def reference(folder, prompts, max_tokens, device="cpu"):
    """The text that transformers gives for each prompt, from the files."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    texts = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt").to(device)
        output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        texts.append(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    return texts


async def texts_of(dag, prompts, max_tokens, **settings):
    return list(map("".join, await asyncio.gather(*(dag.execute(each, max_tokens, **settings) for each in prompts))))


async def counts_of(dag, language, name=None):
    """Those of the engine's first replica, or one of them."""
    (replicas,) = await dag.call(language.actor.stats)
    return replicas[0] if name is None else replicas and replicas[0][name]
