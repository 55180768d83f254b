"""One graph embeds a question, searches, reranks, and streams an answer with its sources.

Its input is `messages`, so it is also an OpenAI model. The sources are then a further field of the reply.

aiodag serve examples/retrieval.py:answer
aiodag call answer 'messages=[{"role": "user", "content": "When does the library close?"}]'
"""

import asyncio
from collections.abc import AsyncIterator

import numpy

import aiodag
from aiodag_server.models import Embedder, LanguageModel, Reranker

DOCUMENTS = [
    "The library closes at 7 pm.",
    "Library cards are free for residents.",
    "The swimming pool closes at 9 pm.",
    "The market is held every Saturday.",
    "Bus 12 runs from the station to the harbour.",
]


@aiodag.actor
class Library:
    def __init__(self, embed: aiodag.Dag, documents: list[str]) -> None:
        self.embed, self.documents = embed, documents

    async def __aenter__(self) -> None:
        self.vectors = numpy.stack(await asyncio.gather(*map(self.embed.execute, self.documents)))

    async def __aexit__(self, *_: object) -> None:
        pass

    def read(self, messages: list[dict[str, str]], max_tokens: int = 48, temperature: float = 0.0) -> dict:
        if not (messages and (question := messages[-1].get("content"))):
            raise aiodag.InvalidInputError("messages: the last one must have a question as its content")
        return {"question": question, "max_tokens": max_tokens, "temperature": temperature}

    def search(self, vector: numpy.ndarray) -> list[str]:
        return [self.documents[at] for at in (self.vectors @ -vector).argsort()[:3]]

    def ask(self, question: str, near: list[str], scores: list[float]) -> dict:
        sources = [text for score, text in sorted(zip(scores, near, strict=True), reverse=True)[:1]]
        content = "\n".join([*sources, "", f"Answer from the text above: {question}"])
        return {"sources": sources, "messages": [{"role": "user", "content": content}]}

    async def cite(self, sources: list[str], pieces: AsyncIterator[str | dict]) -> AsyncIterator[str | dict]:
        yield {"sources": sources}
        async for piece in pieces:
            yield piece


embedder = Embedder.bind("sentence-transformers/all-MiniLM-L6-v2")
reranker = Reranker.bind("cross-encoder/ms-marco-MiniLM-L6-v2")
language = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct").actor

with aiodag.InputNode() as inp:
    embed = embedder.embed.bind(inp)
library = Library.bind(embed, DOCUMENTS)

with aiodag.InputNode() as inp:
    request = library.read.bind(inp.messages, inp.max_tokens, inp.temperature)
    question = request["question"]
    near = library.search.bind(embedder.embed.bind(question))
    asked = library.ask.bind(question, near, reranker.score.bind(question, near))
    # Unlike `chat`, `complete` also gives the finish reason and the counts of tokens, which OpenAI's clients read.
    pieces = language.complete.bind(
        asked["messages"], max_tokens=request["max_tokens"], temperature=request["temperature"]
    )
    answer = library.cite.bind(asked["sources"], aiodag.whole(pieces))
