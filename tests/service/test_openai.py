"""The OpenAI routes, through the real SDK: in front of users' graphs, and of the three kinds of model."""

import asyncio
import json

import numpy
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiodag
import aiodag_server
from aiodag.client import Client
from aiodag_server.models import embedding_flow
from aiodag_server.models.encoders import by_length
from tests.service.serving import serve_command, serving
from tests.support import Journal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of /v1/completions.

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Cats purr.", "", "Paris is the capital of France. " * 9, "long " * 700, "你好 🎉", " A dog barks at night. "]


def user(content):
    return [{"role": "user", "content": content}]


def sdk(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@aiodag.flow
async def spell(messages: list[dict[str, str]], temperature: float = 1.0):
    text = messages[-1]["content"]
    for letter in text:
        if letter == "!":
            raise RuntimeError("secret")
        yield letter
    if text.startswith("/"):
        try:
            await asyncio.Event().wait()
        finally:
            Journal(text).write("closed")


@aiodag.actor
class Plain:
    def shout(self, prompt: str) -> str:
        return prompt.upper()

    def measure(self, texts: list[str]):
        return torch.tensor([[len(text), 0.5] for text in texts])


@pytest.fixture(scope="module")
async def own():
    plain = Plain.bind()
    with aiodag.InputNode() as inp:
        shout = plain.shout.bind(inp.prompt)
    with aiodag.InputNode() as inp:
        measure = plain.measure.bind(inp.texts)
    graphs = {"spell": aiodag.compile(spell, max_inflight=1, max_queued=0), "shout": shout, "measure": measure}
    async with serving(aiodag_server.create_app(graphs, launcher="inline")) as served:
        yield served


@pytest.fixture
async def client(own):
    async with sdk(own[1]) as client:
        yield client


async def test_a_graph_is_a_model_by_the_name_of_its_input(client):
    assert [each.id async for each in client.models.list()] == ["spell", "shout", "measure"]
    assert (await client.models.retrieve("shout")).object == "model"
    parts = [{"type": "text", "text": "ab"}, {"type": "text", "text": "cde"}]
    chat = await client.chat.completions.create(model="spell", messages=user(parts), stop="cd", top_p=1, seed=None)
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == ("ab\n", "stop")
    completion = await client.completions.create(model="shout", prompt=["a", "b"], n=2, extra_body={"own_field": 1})
    assert [(each.index, each.text) for each in completion.choices] == [(0, "A"), (1, "A"), (2, "B"), (3, "B")]
    for options in ({}, {"encoding_format": "float"}):
        embedded = await client.embeddings.create(model="measure", input=["a", "bcd"], **options)
        assert [each.embedding for each in embedded.data] == [[1, 0.5], [3, 0.5]]


async def test_chunks_are_framed_as_clients_expect(own):
    body = {"messages": user("a\n"), "stream": True, "stream_options": {"include_usage": True}, "stop": None}
    async with own[0].post("/v1/chat/completions", data=json.dumps(body)) as response:
        *events, done, end = (await response.text()).split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    *chunks, last = [json.loads(each.removeprefix("data: ")) for each in events]
    assert {(each["object"], each["id"]) for each in chunks} == {("chat.completion.chunk", last["id"])}
    assert [(each["choices"][0]["delta"], each["choices"][0]["finish_reason"]) for each in chunks] == [
        ({"role": "assistant", "content": "a"}, None),
        ({"content": "\n"}, None),
        ({}, "stop"),
    ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    async with own[0].get("/health") as response:
        assert response.status == 200


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"model": "absent"}, 404, "model"),
        ({"model": "shout"}, 400, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": None}, 400, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "messages"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, 400, "messages"),
        ({"temperature": "warm"}, 400, "temperature"),
        ({"temperature": -3}, 400, "temperature"),
        ({"max_completion_tokens": 0}, 400, "max_completion_tokens"),
        ({"top_p": 0.5}, 400, "top_p"),
        ({"max_completion_tokens": 5}, 400, "max_completion_tokens"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"n": 0}, 400, "n"),
        ({"stop": [""]}, 400, "stop"),
        ({"messages": user("!"), "stream": True}, 500, None),
    ],
)
async def test_a_bad_request_names_its_field(client, fields, status, param):
    with pytest.raises(openai.APIStatusError) as caught:
        await client.chat.completions.create(model="spell", messages=user("a"), extra_body=fields)
    assert (caught.value.status_code, caught.value.param) == (status, param)
    assert "secret" not in caught.value.message


async def test_a_late_error_raises_and_a_client_that_leaves_frees_its_place(client, journal):
    with pytest.raises(openai.APIError, match="the server's log has request"):
        async for _ in await client.chat.completions.create(model="spell", messages=user("ab!"), stream=True):
            pass
    async with await client.chat.completions.create(model="spell", messages=user(str(journal.path)), stream=True):
        with pytest.raises(openai.RateLimitError) as caught:
            await client.chat.completions.create(model="spell", messages=user("a"))
        assert caught.value.response.headers["retry-after"] == "1"
    await journal.sees("closed")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    flags = [f"--model={each}" for each in (CHAT, EMBEDDER, RERANKER)]
    with serve_command(*flags, "--stages=2", log=tmp_path_factory.mktemp("log") / "log") as (_, url):
        yield url


async def test_chat_equals_generate_with_the_models_template(models):
    tokenizer, model = AutoTokenizer.from_pretrained(CHAT), AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")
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


async def test_embeddings_equal_sentence_transformers_alone_and_in_a_batch(models):
    reference = SentenceTransformer(EMBEDDER)
    async with sdk(models) as client:
        results = await asyncio.gather(
            *(client.embeddings.create(model=EMBEDDER, input=each) for each in [TEXTS, *TEXTS])
        )
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            await client.embeddings.create(model=EMBEDDER, input="a", dimensions=8)
    vectors = [each.embedding for result in results for each in result.data]
    numpy.testing.assert_allclose(vectors, reference.encode(TEXTS * 2), atol=1e-5)
    assert results[0].usage.prompt_tokens == sum(each.usage.prompt_tokens for each in results[1:]) > 256


async def test_a_models_default_prompt_is_put_first(tmp_path):
    reference = SentenceTransformer(EMBEDDER, prompts={"query": "Find this: "}, default_prompt_name="query")
    reference.save(str(tmp_path), create_model_card=False)
    async with aiodag.compile(embedding_flow(str(tmp_path)), launcher="inline") as dag:
        numpy.testing.assert_allclose((await dag.execute(TEXTS))["embeddings"], reference.encode(TEXTS), atol=1e-5)


async def test_scores_equal_the_cross_encoders(models):
    query = "What is the capital of France?"
    async with Client(models) as client:
        result = await client.execute("rerank", query=query, documents=TEXTS)
    expected = CrossEncoder(RERANKER).predict([(query, each) for each in TEXTS])
    numpy.testing.assert_allclose(result["scores"], expected, atol=1e-3)
    assert result["order"] == list(numpy.argsort(-expected))


def test_a_long_text_gets_a_pass_of_its_own():
    assert list(by_length([5, 250, 7, 6, 240])) == [[1, 4], [2, 3, 0]]
