"""Runs embed, search and rerank on Ray Serve, with batched models from sentence-transformers.

Its throughput optimizations are on and its access log is off. The search is in the ingress, which saves it two hops.
"""

import os
import signal
import sys
from typing import Any

import numpy
from starlette.requests import Request

from benchmarks import corpus
from benchmarks.private_ray import private_ray

os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"


def application(serve: Any, threads: int, vectors: Any) -> Any:
    deploy = serve.deployment(max_ongoing_requests=128, ray_actor_options={"num_cpus": 0})
    batch = serve.batch(max_batch_size=32, batch_wait_timeout_s=0)

    def load(kind: str, name: str) -> Any:
        import sentence_transformers
        import torch

        torch.set_num_threads(threads)
        return getattr(sentence_transformers, kind)(name)

    class Embedder:
        def __init__(self) -> None:
            self._model = load("SentenceTransformer", corpus.EMBEDDING)

        @batch  # type: ignore[untyped-decorator]
        async def embed(self, texts: list[str]) -> list[Any]:
            return list(self._model.encode(texts, show_progress_bar=False))

    class Reranker:
        def __init__(self) -> None:
            self._model = load("CrossEncoder", corpus.RERANKING)

        @batch  # type: ignore[untyped-decorator]
        async def score(self, queries: list[str], documents: list[list[str]]) -> list[Any]:
            pairs = [(query, each) for query, own in zip(queries, documents, strict=True) for each in own]
            return list(self._model.predict(pairs, show_progress_bar=False).reshape(len(queries), -1))

    class Ingress:
        def __init__(self, embedder: Any, reranker: Any) -> None:
            self._embed, self._score = embedder.embed, reranker.score
            self._documents = corpus.documents()

        async def __call__(self, request: Request) -> Any:
            query = "Is it ready?" if request.method == "GET" else (await request.json())["query"]
            order = (vectors @ -await self._embed.remote(query)).argsort()
            near = [self._documents[at] for at in order[: corpus.NEAREST]]
            return [near[at] for at in numpy.argsort(await self._score.remote(query, near))[::-1][: corpus.BEST]]

    return deploy(Ingress).bind(deploy(Embedder).bind(), deploy(Reranker).bind())


if __name__ == "__main__":
    with private_ray(log_to_driver=False):
        from ray import serve

        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        port = int(sys.argv[-1].removeprefix("--port="))
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
        threads, vectors = int(os.environ["BENCHMARK_THREADS"]), numpy.load(os.environ["BENCHMARK_VECTORS"])
        serve.run(application(serve, threads, vectors), logging_config=quiet)
        signal.pause()
