"""Tiny language models, split into stages, against transformers in one process."""

import asyncio
import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import aiodag
import aiodag_server
from aiodag_server.models import LanguageModel, checkpoints
from aiodag_server.models.language.text import TextStream
from tests.service.serving import serving
from tests.service.tiny import (
    END,
    amend,
    one_thread,  # noqa: F401
    reference,
    texts_of,
    tiny_model,
    tiny_tokenizer,
)

# The long one is prefilled in chunks, while the others decode. The last one is its start.
PROMPTS = ["one two three", "a", "the quick brown fox " * 16, "🎉 six", "the quick brown fox " * 2]
INDEX = "model.safetensors.index.json"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture(scope="module")
async def generate(llama):
    async with aiodag.compile(LanguageModel(str(llama), 2).generate, launcher="inline") as dag:
        yield dag


async def served(folder, prompts, max_tokens, stages=2):
    async with aiodag.compile(LanguageModel(str(folder), stages, "float32").generate, launcher="inline") as dag:
        return await texts_of(dag, prompts, max_tokens)


def rope(kind, **parameters):
    return {"max_position_embeddings": 1024, "rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def longrope(original):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 1024 / original}
    return rope("longrope", original_max_position_embeddings=original, **factors)


@pytest.mark.parametrize(
    ("layout", "stages", "settings"),
    [
        ("llama", 1, {"tie_word_embeddings": True}),
        ("llama", 3, {"tie_word_embeddings": True, "attention_bias": True}),
        ("mistral", 3, {"sliding_window": 4}),
        ("mistral", 2, {"sliding_window": 4, "layer_types": ["sliding_attention", *["full_attention"] * 3]}),
        ("qwen2", 3, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("qwen3", 4, {}),
        # One prompt passes the original length as it decodes, and then the long one does in its second chunk.
        ("llama", 2, longrope(16)),
        ("llama", 2, longrope(300)),
        ("llama", 2, rope("dynamic", factor=4.0)),
        ("qwen3", 2, rope("yarn", factor=4.0, original_max_position_embeddings=256)),
    ],
)
async def test_every_layout_equals_generate_alone_and_in_a_batch(tmp_path, layout, stages, settings):
    tiny_model(tmp_path, layout, **settings)
    expected = reference(tmp_path, PROMPTS, 8)
    async with aiodag.compile(LanguageModel(str(tmp_path), stages, "float32").generate, launcher="inline") as dag:
        assert "".join(await dag.execute(PROMPTS[2], 8)) == expected[2]
        assert await texts_of(dag, PROMPTS, 8) == expected


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def weights(folder):
    return {name: tensor for path in shards(folder) for name, tensor in load_file(path).items()}


def others(folder):
    return {name: tensor.flip(-1).contiguous() for name, tensor in weights(folder).items()}


def save_whole(folder, tensors, without=None):
    save_file({name: each for name, each in tensors.items() if name != without}, folder / "model.safetensors")


def tied_with_another_head(folder):
    amend(folder / "config.json", tie_word_embeddings=True)


def tied_with_only_a_head(folder):
    tied_with_another_head(folder)
    save_whole(folder, weights(folder), without=EMBEDDING)


def with_a_stale_shard(folder):
    save_file(others(folder), folder / "model-00000-of-00009.safetensors")


def whole_beside_old_shards(folder):
    save_whole(folder, others(folder))


def with_its_file_named_in_the_config(folder):
    save_file(others(folder), folder / "tuned.safetensors")
    amend(folder / "config.json", transformers_weights="tuned.safetensors")


def with_shards_of_other_names(folder):
    for path in shards(folder):
        path.rename(folder / path.name.replace("model-", "part-"))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("model-", "part-"))


def with_generation_settings_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    amend(folder / "config.json", suppress_tokens=list(range(1000)))


@pytest.mark.parametrize(
    "alter",
    [
        tied_with_another_head,
        tied_with_only_a_head,
        with_a_stale_shard,
        whole_beside_old_shards,
        with_its_file_named_in_the_config,
        with_shards_of_other_names,
        with_generation_settings_in_the_config,
    ],
)
async def test_an_unusual_checkpoint_gives_transformers_text(copy, alter):
    alter(copy)
    assert await served(copy, ["one two"], 8) == reference(copy, ["one two"], 8)


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    """The Hub has one model, which is `copy`. It gives the model's folder in the cache, and the revisions asked for."""
    cache, revisions = tmp_path / "a-commit", []

    def snapshot_download(name, revision, **patterns):
        revisions.append(revision)
        cache.mkdir(exist_ok=True)
        for each in huggingface_hub.utils.filter_repo_objects([path.name for path in copy.iterdir()], **patterns):
            shutil.copy(copy / each, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(checkpoints, "_snapshots", {})
    return cache, revisions


async def test_only_the_weights_that_transformers_would_read_are_fetched(copy, hub):
    with_shards_of_other_names(copy)
    (copy / "model-00000-of-00009.safetensors").write_bytes(b"stale")
    assert await served("owner/model", ["one"], 4) == reference(copy, ["one"], 4)
    assert not shards(hub[0])


def test_a_model_that_is_declared_again_keeps_its_commit_and_needs_the_hub_only_if_the_cache_was_emptied(hub):
    cache, revisions = hub
    files = sorted(checkpoints.fetch("owner/model", "language").iterdir())
    count = len(revisions)
    checkpoints.fetch("owner/model", "language")
    assert len(revisions) == count
    shutil.rmtree(cache)
    assert sorted(checkpoints.fetch("owner/model", "language").iterdir()) == files
    assert revisions == [None] + ["a-commit"] * (2 * count - 1)


ENDS_EARLY = {"eos_token_id": list(range(END // 2))}


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {"suppress_tokens": list(range(1200))}),
        ({}, {"begin_suppress_tokens": list(range(1500))}),
        ({}, {"bad_words_ids": [[each] for each in range(0, END, 2)]}),
        ({}, {"sequence_bias": [[[300], 9.0]]}),
        ({}, {"encoder_repetition_penalty": 9.0}),
        ({}, {"forced_bos_token_id": 300, "forced_eos_token_id": 301}),
        ({}, {"exponential_decay_length_penalty": [1, 9.0]}),
        ({"repetition_penalty": 0.01}, {"no_repeat_ngram_size": 2}),
        ({"repetition_penalty": 0.01}, {"encoder_no_repeat_ngram_size": 1}),
        (ENDS_EARLY, {"min_new_tokens": 6}),
        (ENDS_EARLY, {"min_length": 9}),
    ],
    ids=lambda settings: next(iter(settings), ""),
)
async def test_the_generation_config_is_followed(copy, base, settings):
    prompts = ["one two", "a"]
    amend(copy / "generation_config.json", **base)
    without = reference(copy, prompts, 8)
    amend(copy / "generation_config.json", **settings)
    assert await served(copy, prompts, 8, stages=1) == reference(copy, prompts, 8) != without


def setting(file, **settings):
    return lambda folder: amend(folder / file, **settings)


def with_two_versions_of_a_tensor(folder):
    save_file({HEAD: others(folder)[HEAD]}, folder / "more.safetensors")
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    amend(folder / INDEX, weight_map=listed | {HEAD: "more.safetensors", "other": listed[HEAD]})


def with_a_tokenizer_that_tidies_spaces(folder):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate("ab,.")}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=True).save_pretrained(folder)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (shutil.rmtree, "was not found"),
        (setting("config.json", model_type="gpt2"), "not supported: it is a gpt2 model.*Declare it with Pipeline"),
        (setting("config.json", num_hidden_layers=1), "1 layers, so it cannot be split into 2"),
        (setting("config.json", quantization_config={"quant_method": "fp8"}), "quantized"),
        (setting("config.json", is_causal=False), "not causal"),
        (setting("adapter_config.json", peft_type="LORA"), "an adapter"),
        (setting("generation_config.json", num_beams=4), "sets num_beams to 4"),
        (setting("generation_config.json", stop_strings=["a"]), "sets stop_strings"),
        (setting("generation_config.json", bad_words_ids=[1]), "is not valid"),
        (lambda folder: (folder / INDEX).unlink(), "no weights in safetensors"),
        (lambda folder: shards(folder)[0].unlink(), "lacks its weights' file model-00001"),
        (lambda folder: shards(folder)[0].write_bytes(b"cut"), "cannot be read"),
        (lambda folder: save_whole(folder, weights(folder), without=HEAD), f"lack {HEAD}"),
        (lambda folder: save_whole(folder, {name: each.char() for name, each in weights(folder).items()}), "quantized"),
        (with_two_versions_of_a_tensor, f"2 versions of {HEAD}"),
        (with_a_tokenizer_that_tidies_spaces, "clean_up_tokenization_spaces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_model_that_would_not_give_transformers_text_is_refused(copy, alter, message):
    alter(copy)
    with pytest.raises(aiodag.GraphError, match=message):
        await served(copy, ["a"], 1)


async def test_a_window_that_only_transformers_cache_has_bounds_the_context(copy):
    amend(copy / "config.json", sliding_window=8)
    assert await served(copy, ["one"], 5) == reference(copy, ["one"], 5)
    with pytest.raises(aiodag.InvalidInputError, match="context is 8 tokens"):
        await served(copy, ["one"], 6)


async def test_logits_that_are_not_numbers_fail_the_request(copy):
    save_whole(copy, weights(copy) | {"model.norm.weight": torch.full([32], torch.nan)})
    with pytest.raises(RuntimeError, match="logits are NaN"):
        await served(copy, ["a"], 1)


async def test_sampling_and_stopping(generate):
    settings = [{}, {"temperature": 2, "top_p": 1e-9}, *({"temperature": 2, "seed": n} for n in (1, 1, 2))]
    texts = await asyncio.gather(*(generate.execute("one", 12, **each) for each in settings))
    greedy, narrowest, seeded, same_seed, other_seed = map("".join, texts)
    assert greedy == narrowest != seeded == same_seed != other_seed
    stop = texts[0][3][-2:] + texts[0][4][:2]
    assert "".join(await generate.execute("one", 12, stop=["absent", "", stop])) == greedy.partition(stop)[0] != greedy


async def test_a_bad_input_is_refused_before_it_reaches_a_batch(generate):
    for prompt, message in [
        ("", "empty"),
        ("x" * 10**7, "too long at 10000000 characters"),
        ("x" * 3000, "3000 tokens"),
    ]:
        with pytest.raises(aiodag.InvalidInputError, match=message):
            await generate.execute(prompt)
    for bad in ({"top_p": "high"}, {"top_p": 0}, {"max_tokens": -1000}, {"temperature": float("nan")}):
        with pytest.raises(aiodag.InvalidInputError, match=f"{next(iter(bad))}: "):
            await generate.execute("one", **bad)


async def test_a_prompt_that_cannot_fit_is_not_tokenized_whole(copy, monkeypatch):
    amend(copy / "config.json", max_position_embeddings=100_000)
    language, lengths = LanguageModel(str(copy)), []
    encode = PreTrainedTokenizerFast.encode
    monkeypatch.setattr(
        PreTrainedTokenizerFast,
        "encode",
        lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more),
    )
    async with aiodag.compile(language.generate, launcher="inline") as dag:
        with pytest.raises(aiodag.InvalidInputError, match="too long at 1200000 characters"):
            await dag.execute("a " * 600_000)
    assert 0 < sum(lengths) < 300_000


@pytest.mark.parametrize("template", [None, "{% for each in messages %}{{ each.content }}{% endfor %}"])
async def test_the_examples_in_a_models_schemas_are_answered(copy, template):
    amend(copy / "tokenizer_config.json", chat_template=template)
    language = LanguageModel(str(copy))
    app = aiodag_server.create_app({"generate": language.generate, "chat": language.chat}, launcher="inline")
    async with serving(app) as (http, _):
        for name in ("generate", "chat"):
            async with http.get(f"/graphs/{name}") as response:
                inputs = (await response.json())["input_schema"]["properties"]
            body = {name: each["examples"][0] for name, each in inputs.items() if "examples" in each}
            async with http.post(f"/graphs/{name}", json=body | {"max_tokens": 2}) as response:
                assert (await response.text()).endswith("event: end\ndata: null\n\n")
        assert ("messages" in body) == bool(template)
        async with http.post("/graphs/chat", json={"messages": [{"role": "user", "text": "a"}]}) as response:
            assert ("messages[0].content: it is required" if template else "no chat template") in await response.text()


@pytest.mark.parametrize("prompt", ["Hi", "Hi \ufffd"])
def test_text_that_only_looks_like_the_start_of_a_stop_is_kept(prompt):
    tokenizer = tiny_tokenizer()
    text = TextStream(tokenizer.backend_tokenizer, tokenizer.encode(prompt), ["the end"])
    pieces = [*map(text.add, tokenizer.encode(" the 鷹 and the")), text.finish()]
    assert "".join(pieces) == " the 鷹 and the"


def test_a_continuation_keeps_its_leading_space_after_a_long_prompt_of_bytes():
    words = [*(f"<0x{each:02X}>" for each in range(256)), "▁one"]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    assert TextStream(tokenizer, tokenizer.encode("鷹" * 100).ids, None).add(256) == " one"
