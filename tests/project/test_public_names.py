"""Whatever is public stays public, so nothing may become so by accident."""

import subprocess
import sys

import aiodag
import aiodag.client
import aiodag_server
from aiodag_server import models as models_package

ERRORS = "AiodagError ActorDiedError ClosedError CollectiveError GraphError InvalidInputError NodeError OverloadedError"
WRITING = "actor attach barrier batch collective either flow whole InputNode MultiOutputNode ReduceOp SKIP State"
RUNNING = "compile plan priority request_id streamed Autoscale Dag Plan Stream TorchTensorType"
MODELS = "Embedder LanguageModel Pipeline Reranker embedding_flow reranking_flow"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_packages_export_exactly_these():
    assert sorted(aiodag.__all__) == sorted(f"{ERRORS} {WRITING} {RUNNING}".split())
    assert all(hasattr(aiodag, name) for name in aiodag.__all__)
    assert aiodag.client.__all__ == ["Client", "SyncClient"]
    assert aiodag_server.__all__ == ["create_app", "respond", "router"]
    assert models_package.__all__ == MODELS.split()
    rounds = ["allgather", "allreduce", "alltoall", "barrier", "broadcast", "reduce", "reducescatter"]
    assert sorted(aiodag.collective.__all__) == rounds


def test_the_classes_offer_exactly_these():
    running = {"execute", "submit", "stream", "sequence", "call", "stats", "record", "close", "is_open", "is_full"}
    assert public(aiodag.Dag) == running | {"metrics", "on_release", "scale", "update"}
    assert public(aiodag.Stream) == {"aclose", "read_ready"}
    assert public(aiodag.client.Client) == {"execute", "stream", "close"}


def test_importing_loads_no_heavy_library():
    heavy = "{'ray', 'torch', 'numpy', 'opentelemetry', 'fastapi'}"
    code = f"import sys, aiodag; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
