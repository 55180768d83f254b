"""Retrieve, rerank, generate and stream, as one service. Its input is `messages`, so it is also an OpenAI model.

aiodag serve examples/retrieval.py:answer
aiodag call answer 'messages=[{"role": "user", "content": "When does the library close?"}]'
"""

from collections.abc import AsyncIterator

import aiodag
from aiodag_server.models import LanguageModel, embedding_flow, reranking_flow

DOCUMENTS = [
    "The library closes at 7 pm.",
    "Library cards are free for residents.",
    "The swimming pool closes at 9 pm.",
    "The market is held every Saturday.",
    "Bus 12 runs from the station to the harbour.",
]
index = {}


@aiodag.flow(
    embed=embedding_flow("sentence-transformers/all-MiniLM-L6-v2", actors_in_all=3),
    rerank=reranking_flow("cross-encoder/ms-marco-MiniLM-L6-v2", actors_in_all=3),
    chat=LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", actors_in_all=3).chat,
)
async def answer(
    embed, rerank, chat, messages: list[dict[str, str]], max_tokens: int = 48, temperature: float = 0.0
) -> AsyncIterator[str | dict]:
    if not (messages and (question := messages[-1].get("content"))):
        raise aiodag.InvalidInputError("messages: the last one must have a question as its content")
    if not index:
        index.update(await embed.execute(DOCUMENTS))
    (vector,) = (await embed.execute([question]))["embeddings"]
    near = [DOCUMENTS[at] for at in (index["embeddings"] @ -vector).argsort()[:3]]
    best = near[(await rerank.execute(question, near))["order"][0]]
    asked = {"role": "user", "content": f"{best}\n\nAnswer from the text above: {question}"}
    async for item in chat.stream([asked], max_tokens=max_tokens, temperature=temperature):
        yield item
