"""The routes for reranking and for transcription, in front of users' graphs."""

from collections.abc import AsyncIterator

import aiohttp
import numpy
import openai
import pytest

import aiodag
import aiodag_server
from tests.service.serving import serving


@aiodag.actor
class Overlap:
    def score(self, query: str, documents: list[str], weight: float = 1.0):
        return numpy.array([weight * each.count(query) for each in documents if each != "lost"])


@aiodag.flow
async def hear(audio: bytes, language: str = "?", prompt: str = "", speakers: int = 1):
    segments = [{"start": 0, "end": 1.5, "text": audio.decode()}, {"start": 3661.25, "end": 3662, "text": "Bye"}]
    return {"text": f"{audio.decode()} {language} {speakers + 1}", "segments": segments}


@aiodag.flow
async def spell(audio: AsyncIterator[bytes]):
    async for chunk in audio:
        for letter in chunk.decode():
            yield letter


@pytest.fixture(scope="module")
async def server():
    with aiodag.InputNode() as inp:
        overlap = Overlap.bind().score.bind(inp.query, inp.documents, inp.weight)
    graphs = {"overlap": overlap, "hear": hear, "spell": spell}
    async with serving(aiodag_server.create_app(graphs, launcher="inline")) as served:
        yield served


@pytest.fixture
async def transcribe(server):
    async with openai.AsyncOpenAI(base_url=f"{server[1]}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk.audio.transcriptions.create


async def post(server, path, **options):
    async with server[0].post(path, **options) as response:
        return response.status, await response.json()


async def test_documents_come_back_best_first(server):
    body = {"model": "overlap", "query": "a", "documents": ["b", {"text": "aa"}, "a"], "weight": 0.5}
    best, second = {"index": 1, "relevance_score": 1.0}, {"index": 2, "relevance_score": 0.5}
    _, first_version = await post(server, "/v1/rerank", json=body | {"top_n": 1})
    assert (first_version["model"], first_version["results"]) == ("overlap", [best | {"document": {"text": "aa"}}])
    for path, more in (("/v2/rerank", {}), ("/v1/rerank", {"return_documents": False})):
        _, reply = await post(server, path, json=body | more)
        assert reply["results"] == [best, second, {"index": 0, "relevance_score": 0}]


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"documents": []}, 400, "documents"),
        ({"documents": ["a", {"title": "b"}]}, 400, "documents"),
        ({"documents": ["a"] * 2049}, 400, "documents"),
        ({"query": None}, 400, "query"),
        ({"top_n": 0}, 400, "top_n"),
        ({"model": "hear"}, 400, "model"),
        ({"model": "absent"}, 404, "model"),
        ({"documents": ["a", "lost"]}, 500, None),
    ],
)
async def test_a_request_to_rerank_that_is_wrong_names_its_field(server, change, status, param):
    got, reply = await post(server, "/v2/rerank", json={"query": "a", "documents": ["a"]} | change)
    assert (got, reply["error"]["param"]) == (status, param)


async def test_the_file_and_the_fields_reach_the_graph_and_each_format_comes_back(transcribe):
    def heard(text=b"Hi", **fields):
        return transcribe(model="hear", file=("a.wav", text), **fields)

    assert (await heard(language="12", temperature=0.5, extra_body={"speakers": 2})).text == "Hi 12 3"
    assert await heard(response_format="text") == "Hi ? 2\n"
    assert (await heard(response_format="verbose_json")).segments[1].end == 3662
    subtitles = "1\n00:00:00,000 --> 00:00:01,500\nHi\n\n2\n01:01:01,250 --> 01:01:02,000\nBye\n"
    assert await heard(response_format="srt") == subtitles
    cues = await heard(b"<b>\n\n0 --> 1", response_format="vtt")
    assert cues.startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.500\n&lt;b> 0 -> 1\n\n2\n")


async def test_pieces_are_joined_or_streamed(transcribe):
    assert (await transcribe(model="spell", file=("a.wav", b"Hi"))).text == "Hi"
    *deltas, done = [each async for each in await transcribe(model="spell", file=("a.wav", b"Hi"), stream=True)]
    assert ([each.delta for each in deltas], done.type, done.text) == (["H", "i"], "transcript.text.done", "Hi")


async def test_a_request_to_transcribe_that_is_wrong_names_its_field(server, transcribe):
    for fields, message in [
        ({"model": "spell", "response_format": "srt"}, "srt needs `segments`"),
        ({"model": "hear", "response_format": "yaml"}, "response_format: "),
        ({"model": "hear", "response_format": "srt", "stream": True}, "stream: "),
        ({"model": "hear", "extra_body": {"speakers": "many"}}, "speakers: "),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            await transcribe(file=("a.wav", b"Hi"), **fields)
    form = aiohttp.FormData({"model": "hear"}, default_to_multipart=True)
    assert (await post(server, "/v1/audio/transcriptions", data=form))[1]["error"]["param"] == "file"
    assert (await post(server, "/v1/audio/transcriptions", json={}))[0] == 415
