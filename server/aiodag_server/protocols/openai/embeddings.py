"""Answers a request for embeddings."""

from typing import Any

import numpy

from aiodag_server.http.context import RequestContext
from aiodag_server.http.problems import Problem
from aiodag_server.protocols.base import as_dict, in_slices
from aiodag_server.protocols.openai import bodies, contents, shapes
from aiodag_server.protocols.openai.fields import Fields

_USUAL_DIMENSIONS = 1024


async def embed(context: RequestContext, model: str, fields: Fields, body: dict[str, Any]) -> dict[str, Any]:
    """Empties `body`, whose ignored fields can be large, before it waits."""
    request = bodies.read(body, bodies.Embedding)
    texts = await contents.texts_or_tokens("input", request.input, bodies.MOST_TEXTS)
    # Clients that send tokens make them with OpenAI's tokenizer, so an input must ask for them.
    if any(type(each) is list for each in texts) and not shapes.names(shapes.items_of(fields.schema("texts")), list):
        raise Problem(400, "input: this model takes text, not tokens")
    keywords, count = await context.compute(fields.checked, fields.keywords(body) | {"texts": texts}), len(texts)
    dimensions = None if "dimensions" in keywords else request.dimensions
    future = fields.served.execute(context, (), keywords)
    request.input = None
    body.clear()
    del texts, keywords
    result = as_dict(await context.wait(future))
    further = dict(result) if isinstance(result, dict) else {"embeddings": result}
    if "embeddings" not in further:
        raise TypeError(f"a graph behind /v1/embeddings gives vectors, or a dict with `embeddings`, not {[*further]}")
    vectors, tokens = further.pop("embeddings"), further.pop("prompt_tokens", None) or 0
    if hasattr(vectors, "to_numpy"):
        vectors = vectors.to_numpy()  # A table's own iterator gives the names of its columns.
    if len(vectors := vectors if hasattr(vectors, "__getitem__") else list(vectors)) != count:
        raise ValueError(f"the graph gave {len(vectors)} vectors for {count} texts")
    data: list[dict[str, Any]] = []
    async for some in in_slices(vectors, weight=_USUAL_DIMENSIONS):
        for vector in map(_float32, some):
            if dimensions not in (None, len(vector)):
                raise Problem(400, f"dimensions: this model's vectors have {len(vector)}, and it cannot give others")
            # In JSON, bytes are base64.
            embedding = vector.tobytes() if request.encoding_format == "base64" else vector
            data.append({"object": "embedding", "index": len(data), "embedding": embedding})
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return fields.extended({"object": "list", "data": data, "model": model, "usage": usage}, further)


def _float32(vector: Any) -> Any:
    if numpy.ma.is_masked(vector):
        raise ValueError("an embedding cannot have masked values")
    array = numpy.asarray(vector.detach().double() if hasattr(vector, "detach") else vector)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"an embedding is a vector of real numbers, not {array.dtype} of the shape {array.shape}")
    with numpy.errstate(over="raise"):
        return array.astype("<f4")
