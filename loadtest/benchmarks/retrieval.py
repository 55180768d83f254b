"""`python -m benchmarks.retrieval PYTHON` measures embed, search and rerank over HTTP, beside Ray Serve."""

import json
import os
import statistics
import sys
import tempfile
from time import perf_counter
from typing import Any

import aiohttp
import numpy
import uvloop

import aiodag
from aiodag_server.models import Embedder, Reranker
from aiodag_server.models.hardware import usable_cores
from benchmarks import corpus
from benchmarks.servers import server
from benchmarks.turns import rate_of
from benchmarks.work import Figures

CLIENTS = 32
OURS = ["aiodag_server.cli", "serve", "benchmarks.retrieval:retrieve"]


@aiodag.actor
class Index:
    def __init__(self, path: str) -> None:
        self._vectors, self._documents = numpy.load(path), corpus.documents()

    def search(self, vector: Any) -> list[str]:
        return [self._documents[at] for at in (self._vectors @ -vector).argsort()[: corpus.NEAREST]]

    def best(self, documents: list[str], scores: list[float]) -> list[str]:
        return [documents[at] for at in numpy.argsort(scores)[::-1][: corpus.BEST]]


def retrieve(threads: int = 1) -> Any:
    embedder = Embedder.options(threads=threads).bind(corpus.EMBEDDING, "float32")
    reranker = Reranker.options(threads=threads).bind(corpus.RERANKING, "float32")
    index = Index.bind(os.environ["BENCHMARK_VECTORS"])  # type: ignore[attr-defined]
    with aiodag.InputNode() as inp:
        near = index.search.bind(embedder.embed.bind(inp.query))
        return index.best.bind(near, reranker.score.bind(inp.query, near))


async def _measure(url: str) -> tuple[float, float, list[Any]]:
    """Gives the median milliseconds at one client, the rate at many, and some answers."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        latencies, answers = [], []

        async def send(query: str) -> int:
            started = perf_counter()
            async with session.post(url, json={"query": query}) as response:
                answers.append(await response.json())
            latencies.append((perf_counter() - started) * 1e3)
            return 1

        await rate_of(1, corpus.queries(80), send)
        p50, first = statistics.median(latencies[20:]), answers[:20]
        return p50, await rate_of(CLIENTS, corpus.queries(8 * CLIENTS), send), first


async def main(peers: str) -> Figures:
    """Each contender runs with one thread for each model and with all, and its better figures count."""
    with aiodag.InputNode() as inp:
        embed = Embedder.bind(corpus.EMBEDDING, "float32").embed.bind(inp)
    async with aiodag.compile(embed, launcher="local") as dag:
        vectors = [await each for each in [dag.execute(text) for text in corpus.documents()]]
    results: dict[str, list[tuple[float, float, list[Any]]]] = {"": [], "_serve": []}
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        numpy.save(file.name, vectors)
        for threads in sorted({1, usable_cores()}):
            environment = os.environ | {"BENCHMARK_VECTORS": file.name, "BENCHMARK_THREADS": str(threads)}
            with server([*OURS, f"--set=threads={threads}"], "/readyz", environment) as (url, _):
                results[""].append(await _measure(f"{url}/graphs/retrieve"))
            with server(["benchmarks.peers.retrieval_on_serve"], "/", environment, peers) as (url, _):
                results["_serve"].append(await _measure(url))
    if (ours := results[""][0][2]) != (theirs := results["_serve"][0][2]):
        raise AssertionError(f"the answers differ: {ours} and {theirs}")
    latencies = {f"p50{name}": min(each[0] for each in tries) for name, tries in results.items()}
    return latencies | {f"rate{name}": max(each[1] for each in tries) for name, tries in results.items()}


if __name__ == "__main__":
    print(json.dumps(uvloop.run(main(sys.argv[1]))))
