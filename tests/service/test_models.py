"""The split model, against transformers in one process."""

import asyncio
import json
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiodag
from aiodag.client import Client
from aiodag_server.models import LanguageModel
from aiodag_server.models.text import TextStream
from tests.service.serving import run_command, serve_command
from tests.service.tiny import tiny_model
from tests.support import until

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


@pytest.mark.parametrize("stages", [1, 2, 3])
async def test_served_text_equals_generate(expected, tmp_path, stages):
    log = tmp_path / "log"
    with serve_command("--model", MODEL, f"--stages={stages}", "--dtype=float32", log=log) as (_, url):
        async with Client(url) as client:
            streams = await asyncio.gather(*(client.execute("generate", each, max_tokens=20) for each in PROMPTS))
            with pytest.raises(aiodag.InvalidInputError, match=r"too long at \d+ tokens.*8192"):
                await client.execute("generate", "word " * 9000)
            with pytest.raises(aiodag.InvalidInputError, match="top_p"):
                await client.execute("generate", "a", top_p=0)
        curl = next(line for line in log.read_text().splitlines() if "/graphs/generate" in line)
        events = subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert ["".join(pieces) for pieces in streams] == expected
    assert not any("\ufffd" in piece for pieces in streams for piece in pieces[:-1])
    assert events.startswith(f"data: {json.dumps(streams[0][0])}\n\n")
    assert events.endswith("event: end\ndata: null\n\n")
    assert log.read_text().count("Loaded layers") == stages


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
        ("qwen3", {}),
    ],
)
async def test_every_layout_equals_generate_alone_and_in_a_batch(tmp_path, layout, settings):
    model, tokenizer = tiny_model(tmp_path, layout, **settings)
    # The long one is prefilled in chunks, while the others decode.
    prompts = ["one two three", "a", "the quick brown fox " * 30, "four five", "🎉 six"]
    expected = [reference(model, tokenizer, prompt, 12 + at) for at, prompt in enumerate(prompts)]
    async with aiodag.compile(LanguageModel(str(tmp_path), 3, "float32").generate, launcher="inline") as dag:
        assert "".join(await dag.execute(prompts[2], 14)) == expected[2]
        together = await asyncio.gather(*(dag.execute(prompt, 12 + at) for at, prompt in enumerate(prompts)))
        assert list(map("".join, together)) == expected


@pytest.mark.gpu
async def test_stages_on_gpus_equal_generate(tmp_path):
    model, tokenizer = tiny_model(tmp_path, "llama")
    prompts = ["one two", "three " * 60]
    async with aiodag.compile(LanguageModel(str(tmp_path), 2, "float32").generate, launcher="local") as dag:
        texts = await asyncio.gather(*(dag.execute(prompt, 12) for prompt in prompts))
    assert list(map("".join, texts)) == [reference(model.cuda(), tokenizer, prompt, 12) for prompt in prompts]


async def test_the_kv_cache_queues_what_does_not_fit_now_and_refuses_what_never_could(tmp_path):
    tiny_model(tmp_path, "llama")
    language = LanguageModel(str(tmp_path), 2, kv_cache_tokens=250)
    async with aiodag.compile(language.generate, launcher="inline") as dag:
        with pytest.raises(aiodag.InvalidInputError, match="the KV cache holds 250 tokens"):
            await dag.execute("a", 250)
        unread = dag.stream("a", 199)
        await anext(unread)
        cancelled, large, small = dag.execute("a", 60), dag.execute("a", 99), dag.execute("a", 4)
        await until(lambda: dag.stats().nodes["step/Stage.forward"].calls > 32)
        assert (language.budget.used, large.done(), small.done()) == (200, False, False)
        cancelled.cancel()
        await unread.aclose()
        assert "".join(await large).startswith("".join(await small)[:2])
    assert language.budget.used == 0


async def test_sampling_and_stopping(tmp_path):
    tiny_model(tmp_path, "llama")
    async with aiodag.compile(LanguageModel(str(tmp_path), 2).generate, launcher="inline") as dag:
        settings = [{}, {"temperature": 2, "top_p": 1e-9}, *({"temperature": 2, "seed": n} for n in (1, 1, 2))]
        texts = await asyncio.gather(*(dag.execute("one", 12, **each) for each in settings))
        greedy, narrowest, seeded, same_seed, other_seed = map("".join, texts)
        assert greedy == narrowest != seeded == same_seed != other_seed
        stop = texts[0][3][-2:] + texts[0][4][:2]
        assert "".join(await dag.execute("one", 12, stop=["absent", stop])) == greedy.partition(stop)[0]
        for prompt, message in [("", "empty"), ("x" * 10**7, "too long at 10000000 characters")]:
            with pytest.raises(aiodag.InvalidInputError, match=message):
                await dag.execute(prompt)
        for setting in ({"top_p": "high"}, {"max_tokens": -1000}, {"temperature": float("nan")}):
            with pytest.raises(aiodag.InvalidInputError, match=f"{next(iter(setting))}: "):
                await dag.execute("one", **setting)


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
        LanguageModel(model, stages)


def test_the_command_reports_a_refused_model_without_a_traceback(tmp_path):
    done = run_command("serve", "--port=0", "--model", str(tmp_path))
    assert done.returncode == 1
    assert done.stderr.endswith("has no config.json, so it is not a transformers model\n")
