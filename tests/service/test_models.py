"""The split model, against transformers in one process."""

import asyncio
import json
import subprocess

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiodag
from aiodag.client import Client
from aiodag_server.models.generation import generation_flow
from aiodag_server.models.text import TextStream
from tests.service.serving import run_command, serve_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Once upon a time",
    "🎉🎉🎉 🎉🎉🎉 🎉🎉🎉 🎉",
    "你好，世界。你好，世界。你好，",  # noqa: RUF001
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n",
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def reference(model, tokenizer, prompt, max_tokens):
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def expected(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    texts = [reference(model, tokenizer, prompt, 20) for prompt in PROMPTS]
    assert "🎉" in texts[1] and "世界" in texts[2]
    return texts


@pytest.mark.timeout(400)
@pytest.mark.parametrize("stages", [1, 2, 3])
async def test_served_text_equals_generate(expected, tmp_path, stages):
    log = tmp_path / "log"
    with serve_command("--model", MODEL, f"--stages={stages}", "--dtype=float32", log=log, patience=300) as (_, url):
        async with Client(url) as client:
            streams = await asyncio.gather(*(client.execute("generate", each, max_tokens=20) for each in PROMPTS))
            with pytest.raises(aiodag.InvalidInputError, match=r"too long at \d+ tokens.*8192"):
                await client.execute("generate", "word " * 9000)
            with pytest.raises(aiodag.InvalidInputError, match="top_p"):
                await client.execute("generate", "a", top_p=0)
        *_, curl = log.read_text().splitlines()
        events = subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert ["".join(pieces) for pieces in streams] == expected
    assert not any("\ufffd" in piece for pieces in streams for piece in pieces[:-1])
    assert events.startswith(f"data: {json.dumps(streams[0][0])}\n\n")
    assert events.endswith("event: end\ndata: null\n\n")
    assert log.read_text().count("Loaded layers") == stages


def tiny_model(folder, tokenizer, layout, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        layout, vocab_size=len(tokenizer), num_hidden_layers=4, head_dim=8, initializer_range=0.5, **sizes, **settings
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder, max_shard_size="4MB")
    tokenizer.save_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("qwen3", {}),
    ],
)
async def test_every_layout_equals_generate(tmp_path, tokenizer, layout, settings):
    model, tokenizer = tiny_model(tmp_path, tokenizer, layout, **settings)
    prompt = "one two three four five six seven"
    async with aiodag.compile(generation_flow(str(tmp_path), 3, "float32"), launcher="inline") as dag:
        assert "".join(await dag.execute(prompt, 12)) == reference(model, tokenizer, prompt, 12)


@pytest.mark.gpu
async def test_stages_on_gpus_equal_generate(tmp_path, tokenizer):
    model, tokenizer = tiny_model(tmp_path, tokenizer, "llama")
    async with aiodag.compile(generation_flow(str(tmp_path), 2, "float32"), launcher="local") as dag:
        assert "".join(await dag.execute("one two", 12)) == reference(model.cuda(), tokenizer, "one two", 12)


async def test_sampling_and_stopping(tmp_path, tokenizer):
    tiny_model(tmp_path, tokenizer, "llama")
    async with aiodag.compile(generation_flow(str(tmp_path), 2), launcher="inline") as dag:
        settings = [{}, {"temperature": 2, "top_p": 1e-9}, *({"temperature": 2, "seed": n} for n in (1, 1, 2))]
        texts = await asyncio.gather(*(dag.execute("one", 12, **each) for each in settings))
        greedy, narrowest, seeded, same_seed, other_seed = map("".join, texts)
        assert greedy == narrowest != seeded == same_seed != other_seed
        stop = texts[0][3][-2:] + texts[0][4][:2]
        assert "".join(await dag.execute("one", 12, stop=["absent", stop])) == greedy.partition(stop)[0]
        for prompt, message in [("", "empty"), ("x" * 10**7, "too long at 10000000 characters")]:
            with pytest.raises(aiodag.InvalidInputError, match=message):
                await dag.execute(prompt)


@pytest.mark.parametrize("prompt", ["Hi", "Hi \ufffd"])
def test_text_that_only_looks_like_the_start_of_a_stop_is_kept(tokenizer, prompt):
    text = TextStream(tokenizer.backend_tokenizer, tokenizer.encode(prompt), ["the end"])
    pieces = [*map(text.add, tokenizer.encode(" the 鷹 and the")), text.finish()]
    assert "".join(pieces) == " the 鷹 and the"


@pytest.mark.parametrize(
    ("model", "stages", "message"),
    [
        ("./no/such/folder", 1, "was not found"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 1, "not supported: it is a distilbert model"),
        (MODEL, 31, "30 layers"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(model, stages, message):
    with pytest.raises(aiodag.GraphError, match=message):
        generation_flow(model, stages)


def test_the_command_reports_a_refused_model_without_a_traceback(tmp_path):
    done = run_command("serve", "--port=0", "--model", str(tmp_path))
    assert done.returncode == 1
    assert done.stderr.endswith("has no config.json, so it is not a transformers model\n")
