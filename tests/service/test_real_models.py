"""A real model of each kind, served once, against the models' own libraries."""

import asyncio
import json
import os
import re
import subprocess
from typing import Literal

import numpy
import openai
import pydantic
import pytest
import torch
from langchain_openai import ChatOpenAI
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import aiodag
from aiodag.client import Client
from aiodag_server import cli
from aiodag_server.app import App
from aiodag_server.http.service import Service
from aiodag_server.models.catalog import load_models
from aiodag_server.settings import Settings
from tests.service.serving import serve_command, serving, session_with
from tests.service.tiny import one_thread  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of /v1/completions.

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Cats purr.", "", "Paris is the capital of France. " * 9, "long " * 700, "你好 🎉", " A dog barks at night. "]
PROMPTS = [
    "Once upon a time",
    "🎉🎉🎉 🎉🎉🎉 🎉🎉🎉 🎉",
    "你好，世界。你好，世界。你好，",  # noqa: RUF001
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n",
]


def user(content):
    return [{"role": "user", "content": content}]


def sdk(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


@pytest.fixture(scope="module")
def models(log):
    environment = os.environ | {
        "TESTS_PRELOAD": "aiodag_server.models.generation transformers.models.llama.modeling_llama"
    }
    with serve_command(f"--model={CHAT}", "--stages=2", "--dtype=float32", log=log, env=environment) as (_, url):
        yield url


@pytest.fixture(scope="module")
async def encoders():
    """In this process, because each that imports transformers takes seconds."""
    graphs, aliases = load_models([EMBEDDER, RERANKER], 1, "float32", None)
    async with serving(App(Service(graphs, Settings(launcher="inline"), aliases))) as (_, url):
        yield url


@pytest.fixture(scope="module")
def original():
    return AutoTokenizer.from_pretrained(CHAT), AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")


async def test_served_text_equals_generate(models, original, log):
    tokenizer, model = original
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs.input_ids.shape[1] :]
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    assert "🎉" in expected[1] and "世界" in expected[2]
    async with Client(models) as client:
        streams = await asyncio.gather(*(client.execute("generate", each, max_tokens=12) for each in PROMPTS))
        with pytest.raises(aiodag.InvalidInputError, match=r"too long at \d+ tokens.*8192"):
            await client.execute("generate", "word " * 9000)
        with pytest.raises(aiodag.InvalidInputError, match="top_p"):
            await client.execute("generate", "a", top_p=0)
    assert ["".join(pieces) for pieces in streams] == expected
    assert not any("\ufffd" in piece for pieces in streams for piece in pieces[:-1])
    curl = next(line for line in log.read_text().splitlines() if "/graphs/generate" in line)
    events = subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert events.startswith(f"data: {json.dumps(streams[0][0])}\n\n")
    assert events.endswith("event: end\ndata: null\n\n")
    assert log.read_text().count("Loaded layers") == 2
    async with session_with(models) as http, http.get("/metrics") as response:
        assert re.search(r'^aiodag_engine_used_blocks{actor="Engine",.*} 0.0$', await response.text(), re.MULTILINE)


async def test_chat_equals_generate_with_the_models_template(models, original):
    tokenizer, model = original
    messages = [{"role": "system", "content": "Be brief."}, *user("What is the capital of France?")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, length:]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "capital of France" in text and len(tokens) < 40
    async with sdk(models) as client:

        def chat(**options):
            return client.chat.completions.create(model=CHAT, messages=messages, temperature=0, **options)

        whole, cut, stopped, endless, refused = await asyncio.gather(
            chat(),
            chat(max_completion_tokens=2),
            chat(stop=["al of Fr"]),
            chat(max_tokens=len(tokens) + 3, extra_body={"ignore_eos": True}),
            client.completions.create(model=CHAT, prompt=[1, 10**6]),
            return_exceptions=True,
        )
        chunks = [each async for each in await chat(stream=True, stream_options={"include_usage": True})]
        by_tokens = await client.completions.create(model=CHAT, prompt=inputs["input_ids"][0].tolist(), temperature=0)
        by_graph = await client.completions.create(model="generate", prompt="a", max_tokens=2, temperature=0)
        assert (by_graph.choices[0].finish_reason, by_graph.usage.prompt_tokens) == ("length", 1)
        empty = await client.completions.create(model=CHAT, prompt=None, max_tokens=0, top_p=0, stop="")
        assert (empty.choices[0].text, empty.choices[0].finish_reason, empty.usage.total_tokens) == ("", "length", 1)
        with pytest.raises(openai.BadRequestError) as too_long:
            await chat(max_tokens=8192)
    assert [(each.choices[0].message.content, each.choices[0].finish_reason) for each in (whole, cut, stopped)] == [
        (text, "stop"),
        (tokenizer.decode(tokens[:2]), "length"),
        (text.partition("al of Fr")[0], "stop"),
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (length, len(tokens))
    assert ("".join(each.choices[0].delta.content or "" for each in chunks[:-1]), chunks[-1].usage) == (
        text,
        whole.usage,
    )
    assert (endless.usage.completion_tokens, endless.choices[0].finish_reason) == (len(tokens) + 3, "length")
    assert by_tokens.choices[0].text == tokenizer.decode(tokens[:16], skip_special_tokens=True)
    assert (refused.param, too_long.value.code) == ("prompt", "context_length_exceeded")


async def test_penalties_and_seeds_change_the_text(models):
    async with sdk(models) as client:

        async def texts(**options):
            completion = await client.completions.create(
                model=CHAT, prompt=" ".join(["one two"] * 5), max_tokens=8, **options
            )
            return [each.text for each in completion.choices]

        plain, penalized, seeded, again = await asyncio.gather(
            texts(temperature=0),
            texts(temperature=0, frequency_penalty=2),
            *(texts(seed=1, n=2, temperature=2) for _ in "ab"),
        )
    assert plain == [" one two" * 4] != penalized
    assert seeded == again != seeded[::-1]


class Capital(pydantic.BaseModel):
    """Look up a capital."""

    country: Literal["France", "Peru"]
    city: str = pydantic.Field(max_length=12)


async def test_the_sdk_gets_a_schema_a_tool_call_and_logprobs(models, original):
    async with sdk(models) as client:
        asked = {"model": CHAT, "messages": user("What is the capital of France?"), "temperature": 0}
        tool = {"tools": [openai.pydantic_function_tool(Capital)], "tool_choice": "required"}

        async def streamed_call():
            async with client.chat.completions.stream(**asked, **tool) as stream:
                return await stream.get_final_completion()

        parsed, called, scored = await asyncio.gather(
            client.chat.completions.parse(**asked, response_format=Capital),
            streamed_call(),
            client.chat.completions.create(**asked, max_tokens=2, logprobs=True, top_logprobs=3),
        )
        unenforceable = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {}}}}
        with pytest.raises(openai.BadRequestError, match="the schema cannot be enforced") as refused:
            await client.chat.completions.create(**asked, response_format=unenforceable, stream=True)
    assert (parsed.choices[0].message.parsed.country, refused.value.param) == ("France", "response_format")
    assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, Capital)
    assert called.choices[0].finish_reason == "tool_calls"
    tokenizer, model = original
    with torch.no_grad():
        inputs = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True, return_tensors="pt")
        best = model(**inputs).logits[0, -1].log_softmax(0).topk(3)
    first, second = scored.choices[0].logprobs.content
    assert [each.token for each in first.top_logprobs] == [tokenizer.decode(each) for each in best.indices]
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert bytes(first.bytes + second.bytes).decode() == scored.choices[0].message.content


async def test_langchain_gets_structured_output_and_runs_a_tool(models):
    async with openai.DefaultAsyncHttpxClient() as http:
        llm = ChatOpenAI(model=CHAT, base_url=f"{models}/v1", api_key="unused", temperature=0, http_async_client=http)
        question = "What is the capital of France?"
        by_schema, by_function, call = await asyncio.gather(
            llm.with_structured_output(Capital).ainvoke(question),
            llm.with_structured_output(Capital, method="function_calling").ainvoke(question),
            llm.bind_tools([Capital], tool_choice="any").ainvoke(question),
        )
        result = {"role": "tool", "content": "Paris", "tool_call_id": call.tool_calls[0]["id"]}
        answer = await llm.ainvoke([*user(question), call, result], max_tokens=3)
    assert (type(by_schema), type(by_function), call.tool_calls[0]["name"]) == (Capital, Capital, "Capital")
    assert answer.content


QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "answer": 0},
    {"question": "Two and two make", "choices": ["seventeen", "four"], "answer": 1},
]


def test_lm_eval_scores_a_multiple_choice_task_as_transformers_does(models, original, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}

    def scores(model):
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "log_samples": True}
        done = lm_eval.simple_evaluate(model, tasks=[dict(task)], **options)
        found = [score for sample in done["samples"]["local"] for score in sample["filtered_resps"]]
        return done["results"]["local"]["acc,none"], [each[1] for each in found], [each[0] for each in found]

    *served, logprobs = scores(LocalCompletionsAPI(f"{models}/v1/completions", model=CHAT, batch_size=4))
    *exact, expected = scores(HFLM(original[1], tokenizer=original[0], device="cpu"))
    assert (served, logprobs) == (exact, pytest.approx(expected, abs=1e-3))
    assert len(logprobs) == 4


async def test_embeddings_equal_sentence_transformers_alone_and_in_a_batch(encoders):
    reference = SentenceTransformer(EMBEDDER)
    async with sdk(encoders) as client:
        results = await asyncio.gather(
            *(client.embeddings.create(model=EMBEDDER, input=each, dimensions=384) for each in [TEXTS, *TEXTS])
        )
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            await client.embeddings.create(model=EMBEDDER, input="a", dimensions=385)
        short = (await client.embeddings.create(model=EMBEDDER, input=TEXTS[0], dimensions=8)).data[0].embedding
    vectors = [each.embedding for result in results for each in result.data]
    numpy.testing.assert_allclose(vectors, reference.encode(TEXTS * 2), atol=1e-5)
    numpy.testing.assert_allclose(short, vectors[0][:8] / numpy.linalg.norm(vectors[0][:8]), atol=1e-5)
    assert results[0].usage.prompt_tokens == sum(each.usage.prompt_tokens for each in results[1:]) > 256


async def test_scores_equal_the_cross_encoders(encoders):
    query = "What is the capital of France?"
    async with Client(encoders) as client:
        result = await client.execute("rerank", query=query, documents=TEXTS)
    async with (
        session_with(encoders) as http,
        http.post("/v2/rerank", json={"query": query, "documents": TEXTS}) as reply,
    ):
        assert [each["index"] for each in (await reply.json())["results"]] == result["order"]
    expected = CrossEncoder(RERANKER).predict([(query, each) for each in TEXTS])
    numpy.testing.assert_allclose(result["scores"], expected, atol=1e-3)
    assert result["order"] == list(numpy.argsort(-expected))


def test_the_command_reports_a_refused_model_without_a_traceback(tmp_path, monkeypatch):
    for name in ("AIODAG_LOG_FORMAT", "AIODAG_LOG_LEVEL"):
        monkeypatch.setenv(name, "")  # So that it is restored, because the command sets it.
    done = CliRunner().invoke(cli.app, ["serve", "--port=0", "--model", str(tmp_path)], catch_exceptions=False)
    assert done.exit_code == 1
    assert done.stderr.endswith("has no config.json, so it is not a transformers model\n")
