"""The OpenAI routes in front of users' graphs, through the real SDK."""

import asyncio
import json
from typing import Any

import numpy
import openai
import pydantic
import pytest

import aiodag
import aiodag_server
from aiodag_server.stops import StopFilter
from tests.service.serving import serving
from tests.support import Journal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of /v1/completions.

MB = 1 << 20
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PICTURE = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]


def user(content):
    return [{"role": "user", "content": content}]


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
        return numpy.array([[len(text), 0.5] for text in texts])


@aiodag.flow
async def mirror(
    k: int,
    messages=None,
    prompt=None,
    texts: list[str | list[int]] | None = None,
    user: str = "nobody",
    floor: float | None = 0.5,
    model=None,
    tools=None,
    stop=None,
    dimensions=None,
    max_completion_tokens=None,
):
    inputs = {name: value for name, value in locals().items() if value is not None}
    return {"got": inputs} | ({"embeddings": [[1]] * len(texts)} if texts else {"text": "ok"})


class Part(pydantic.BaseModel):
    type: str
    text: str = ""


class Said(pydantic.BaseModel):
    role: str
    content: str | list[Part] | None


class Reply(pydantic.BaseModel):
    text: str
    roles: list[str]
    secret: str = pydantic.Field("secret", exclude=True)


@aiodag.flow
async def typed(messages: list[Said]):
    return Reply(text="ok", roles=[each.role for each in messages])


@aiodag.flow
async def replay(items: list[Any], messages=None, prompt=None, logprobs=None, top_logprobs=None):
    for item in items:
        yield item


@aiodag.flow
async def vectors(texts, result):
    return numpy.ma.masked_equal([[1, 2]], 2) if result == "masked" else result


@aiodag.flow
async def endless(prompt):
    while True:
        yield "a" * 10_000


@pytest.fixture(scope="module")
async def own():
    plain = Plain.bind()
    with aiodag.InputNode() as inp:
        shout = plain.shout.bind(inp.prompt)
    with aiodag.InputNode() as inp:
        measure = plain.measure.bind(inp.texts)
    graphs = {"spell": aiodag.compile(spell, max_inflight=1, max_queued=0), "shout": shout, "measure": measure}
    graphs |= {each.name: each for each in (mirror, typed, replay, vectors, endless)}
    async with serving(aiodag_server.create_app(graphs, launcher="local", max_queued_bytes=16 * MB)) as served:
        yield served


@pytest.fixture
async def client(own):
    http = openai.DefaultAsyncHttpxClient(verify=False)  # Loading the certificates would take longer than the test.
    async with openai.AsyncOpenAI(base_url=f"{own[1]}/v1", api_key="unused", max_retries=0, http_client=http) as client:
        yield client


ROUTES = {"chat/completions": {"messages": user("a")}, "completions": {"prompt": "a"}, "embeddings": {"input": "a"}}


@pytest.fixture
def post(own):
    """Gives the status and the JSON of the reply, or of its first chunk."""

    async def post(route, model, **fields):
        async with own[0].post(f"/v1/{route}", json={"model": model} | ROUTES[route] | fields) as response:
            return response.status, json.loads((await response.text()).removeprefix("data: ").partition("\n")[0])

    return post


async def test_a_graph_is_a_model_by_the_name_of_its_input(client):
    assert [each.id async for each in client.models.list()][:3] == ["spell", "shout", "measure"]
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
        ({"top_p": 1.5}, 400, "top_p"),
        ({"top_logprobs": 21}, 400, "top_logprobs"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"moderation": {"model": "m"}}, 400, "moderation"),
        ({"max_completion_tokens": 5}, 400, "max_completion_tokens"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"n": 0}, 400, "n"),
        ({"stop": ["a"] * 65}, 400, "stop"),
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


@pytest.mark.parametrize(
    ("route", "stream"), [*((route, False) for route in ROUTES), ("chat/completions", True), ("completions", True)]
)
async def test_every_field_reaches_the_input_of_its_name(post, route, stream):
    fields = {"k": 3, "user": "ann", "tools": TOOLS, "stop": ["x"], "dimensions": 7, "max_completion_tokens": 9}
    main = {"texts": ["a"]} if route == "embeddings" else ROUTES[route]
    _, reply = await post(route, "mirror", stream=stream, other=1, **fields)
    assert reply["got"] == fields | main | {"model": "mirror", "floor": 0.5}
    _, reply = await post(route, "mirror", stream=stream, k="4", user=None, floor=None, max_tokens=5.0)
    assert reply["got"] == main | {"k": 4, "model": "mirror", "user": "nobody", "max_completion_tokens": 5}
    for fields, message in [({}, "k: this model requires it"), ({"k": None}, "k: Input should be a valid integer")]:
        status, reply = await post(route, "mirror", stream=stream, **fields)
        assert (status, reply["error"]["param"], reply["error"]["message"]) == (400, "k", message)


async def test_a_graph_that_cannot_be_told_to_call_no_tool_is_offered_none(post):
    assert (await post("chat/completions", "mirror", k=1, tools=TOOLS, tool_choice="none"))[1]["got"]["tools"] == []


async def test_messages_keep_what_the_annotation_admits_and_lose_no_part_of_the_conversation(post):
    called = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    messages = [*user(PICTURE), called, {"role": "tool", "content": "1", "tool_call_id": "c1"}]
    assert (await post("chat/completions", "mirror", k=1, messages=messages))[1]["got"]["messages"] == messages
    for model in ("spell", "typed"):
        for message, cause in [(called, "tool_calls: this model takes only text"), (messages[0], "type 'image_url'")]:
            status, reply = await post("chat/completions", model, messages=[message])
            assert (status, cause in reply["error"]["message"]) == (400, True)
    _, reply = await post("chat/completions", "typed", messages=[{"role": "developer", "content": "a", "name": "b"}])
    assert (reply["roles"], "secret" in reply) == (["system"], False)


ECHOED = {"role": "assistant", "content": None, "refusal": None, "annotations": [{}], "tool_calls": []}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False},
        {"functions": [{"name": "f"}], "function_call": "none"},
        {"stop": ""},
        {"stop": ["", "z"]},
        {"stop": []},
        {"messages": [ECHOED, *user("a")]},
        {"messages": [{"role": "function", "name": "f", "content": None}, *user("a")]},
        {"messages": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]}]},
        {"top_p": 0, "temperature": 2, "presence_penalty": -2, "frequency_penalty": 2, "seed": -(2**63), "n": 1.0},
        {"logprobs": False, "top_logprobs": 0, "logit_bias": {}, "modalities": ["text"], "store": True},
        dict.fromkeys(
            openai.types.chat.completion_create_params.CompletionCreateParamsBase.__optional_keys__
            - {"messages", "model"}
        ),
    ],
    ids=lambda fields: next(iter(sorted(fields))),
)
async def test_what_the_published_schema_allows_is_answered(post, fields):
    status, reply = await post("chat/completions", "spell", **fields)
    assert status == 200, reply
    assert reply["choices"][0]["message"]["content"] == "a"


async def test_so_it_is_for_completions_and_embeddings(post):
    assert (await post("completions", "shout", prompt=None, n=2, best_of=2))[1]["choices"][1]["text"] == ""
    assert (await post("completions", "mirror", k=1, max_tokens=0, prompt=[[1]]))[1]["got"]["prompt"] == [1]
    assert (await post("embeddings", "measure", dimensions=2))[1]["data"][0]["embedding"] == [1, 0.5]
    assert (await post("embeddings", "mirror", k=1, input=[1, 2]))[1]["got"]["texts"] == [[1, 2]]


@pytest.mark.parametrize(
    ("route", "model", "fields", "status", "message"),
    [
        ("embeddings", "measure", {"dimensions": 3}, 400, "dimensions: this model's vectors have 2"),
        ("embeddings", "measure", {"input": [[1, 2]]}, 400, "input: this model takes text, not tokens"),
        ("embeddings", "measure", {"input": ["a"] * 2049}, 400, "input: it has 2049 entries"),
        ("completions", "shout", {"prompt": [1, 2]}, 400, "prompt: this model takes text, not tokens"),
        ("completions", "shout", {"prompt": [1, "a"]}, 400, "prompt: a token must be a whole number"),
        ("completions", "shout", {"prompt": [0] * (2**21 + 1)}, 400, "prompt: too long at 2097153 tokens"),
        ("completions", "shout", {"prompt": ["a"] * 65, "n": 2}, 400, "prompt: prompts times n"),
        ("completions", "shout", {"logprobs": 0}, 400, "logprobs: this model does not support it"),
        ("completions", "shout", {"prompt": "a" * MB, "n": 17}, 413, "n: the inputs of its 17 choices come to"),
        ("completions", "mirror", {"k": 1, "user": "a" * MB, "prompt": ["a"] * 17}, 413, "prompt: the inputs of its"),
        (
            "completions",
            "endless",
            {},
            429,
            f"the items that wait for a stream's end have reached the limit of {16 * MB}",
        ),
        ("chat/completions", "spell", {"messages": user([{"type": "text"}])}, 400, "messages[0].content[0].text: it"),
        ("chat/completions", "spell", {"messages": user([{}] * 50_001)}, 400, "messages: they have 50001 parts"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_a_refusal_names_its_cause(post, route, model, fields, status, message):
    got, reply = await post(route, model, **fields)
    assert (got, reply["error"]["message"][: len(message)]) == (status, message)


async def test_an_unused_sampling_field_is_logged_once(post, caplog):
    for stream in (False, True):
        assert (await post("completions", "shout", temperature=0.2, frequency_penalty=1, stream=stream))[0] == 200
    assert caplog.messages == [
        f"shout: the field {name} is unused, because the graph has no input of that name"
        for name in ("temperature", "frequency_penalty")
    ]


async def test_tool_calls_logprobs_and_further_fields_are_the_same_whole_and_streamed(client):
    logprobs = [{"token": each, "logprob": -1.0, "top_logprobs": []} for each in "ab"]
    items = [
        {"sources": ["x"]},
        {"text": "a", "logprobs": logprobs[:1], "finish_reason": None},
        {"text": "b", "logprobs": {"content": logprobs[1:]}, "sources": ["y"]},
        {"tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": '{"a":'}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "1}"}}, {"function": {"name": "g", "arguments": {}}}]},
    ]
    request = {"model": "replay", "messages": user("a"), "logprobs": True, "extra_body": {"items": items}}
    whole = await client.chat.completions.create(**request)
    async with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
        streamed = await stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "ab", "tool_calls")
        assert [each.token for each in choice.logprobs.content] == ["a", "b"]
        assert [
            (each.id[:2], each.type, each.function.name, each.function.arguments) for each in choice.message.tool_calls
        ] == [
            ("c1", "function", "f", '{"a":1}'),
            ("ca", "function", "g", "{}"),
        ]
    assert whole.sources == [source for each in chunks for source in getattr(each, "sources", [])] == ["x", "y"]
    assert chunks[0].choices[0].delta.role is None


async def test_each_of_several_choices_has_its_own_logprobs_and_fields(post):
    items = [{"text": each, "logprobs": {"tokens": [each]}, "score": 1} for each in "ab"]
    _, reply = await post("completions", "replay", items=items, n=2, logprobs=0)
    assert [(each["text"], each["logprobs"], each["score"]) for each in reply["choices"]] == [
        ("ab", {"tokens": ["a", "b"]}, 1)
    ] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_result_with_no_text_and_no_tool_call_is_logged(post, caplog, stream):
    _, reply = await post("chat/completions", "replay", items=[{"tool_calls": [CALL]}], stream=stream)
    assert (reply["choices"][0]["delta" if stream else "message"].get("content"), caplog.messages) == (None, [])
    _, reply = await post("chat/completions", "replay", items=[{"answer": "42", "choices": 1}], stream=stream)
    assert (reply["answer"], len(reply["choices"])) == ("42", 1)
    assert "no text and no tool call, so its answer is empty; it has the keys ['answer', 'choices']" in caplog.text


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([[1e39]], "overflow"),
        ([[[1], [2]]], "of the shape (2, 1)"),
        ([["1"]], "real numbers"),
        ("masked", "masked values"),
        ([[1], [2]], "2 vectors for 1 texts"),
        ({"vectors": [[1]]}, "a dict with `embeddings`"),
    ],
)
async def test_a_result_that_is_no_embedding_fails(post, caplog, result, cause):
    assert (await post("embeddings", "vectors", result=result))[0] == 500
    assert cause in caplog.text


def test_text_is_held_only_while_it_could_begin_a_stop():
    stops = StopFilter(["abd", "", "bx", "abc"])
    assert [stops.release(each) for each in ("xa", "b", "e", "b", "xy")] == ["x", "", "abe", "", ""]
    assert stops.stopped
