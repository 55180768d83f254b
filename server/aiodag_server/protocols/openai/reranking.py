"""Answers a request to rerank documents, in the shape that Cohere's and Jina's clients take."""

import math
import uuid
from typing import Any

from aiodag_server.http.context import RequestContext
from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import as_dict
from aiodag_server.protocols.openai import bodies
from aiodag_server.protocols.openai.fields import Fields


async def rerank(
    context: RequestContext, model: str, fields: Fields, body: dict[str, Any], returns_documents: bool
) -> dict[str, Any]:
    """`returns_documents` holds unless the request says otherwise."""
    request = bodies.read(body, bodies.Reranking)
    texts = [each.get("text") if type(each) is dict else each for each in request.documents]
    if (wrong := next((at for at, each in enumerate(texts) if type(each) is not str), None)) is not None:
        raise Problem(400, f"documents[{wrong}]: it must be a text, or an object with a `text`")
    keywords = await context.compute(fields.checked, fields.keywords(body) | {"documents": texts})
    future = fields.served.execute(context, (), keywords)
    request.documents = []
    body.clear()
    del keywords
    result = as_dict(await context.wait(future))
    further = dict(result) if isinstance(result, dict) else {"scores": result}
    if "scores" not in further:
        raise TypeError(f"a graph behind /v1/rerank gives scores, or a dict with `scores`, not {[*further]}")
    scores, tokens = list(map(float, further.pop("scores"))), further.pop("prompt_tokens", None)
    further.pop("order", None)
    if len(scores) != len(texts):
        raise ValueError(f"the graph gave {len(scores)} scores for {len(texts)} documents")
    if not all(map(math.isfinite, scores)):
        raise ValueError("the graph gave a score that is NaN or infinite")
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n]
    results: list[dict[str, Any]] = [{"index": index, "relevance_score": scores[index]} for index in order]
    if returns_documents if request.return_documents is None else request.return_documents:
        results = [each | {"document": {"text": texts[each["index"]]}} for each in results]
    reply = {"id": f"rerank-{uuid.uuid4().hex}", "model": model, "results": results}
    return fields.extended(reply if tokens is None else reply | {"usage": {"total_tokens": tokens}}, further)
