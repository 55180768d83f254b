"""These rows say what is reported, and set the targets. A key is a turn's name and one of its figures."""

from dataclasses import dataclass, field

_GRAPHS = "Compiled Graphs"
_BARE_COPIES = {"bare copies": "own.bare_sleeping", "bare copies, polling": "own.bare_polling"}
_ENGINES = {"`transformers serve`": "language.loaded_transformers", "llama.cpp": "language.loaded_llama"}
_SERVERS = {
    "Mosec": "mosec",
    "Mosec, batched": "mosec_batched",
    "LitServe": "litserve",
    "FastAPI on Compiled Graphs": "fastapi",
    "Ray Serve": "serve",
}


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    """More is better only for "/s"."""
    ours: str
    baselines: dict[str, str] = field(default_factory=dict)
    """They are kept by label. The best of them counts."""
    least: float | None = None
    """Ours must be this many times better than the baseline."""
    most: float | None = None
    """Ours may be this many times the baseline. With no baseline, this is its own limit."""


def _beside_graphs(work: str, unit: str, key: str, least: float | None = None) -> Row:
    return Row(work, unit, f"aiodag.{key}", {_GRAPHS: f"graphs.{key}"}, least)


def _beside_servers(work: str, unit: str, key: str, least: float | None = None) -> Row:
    return Row(work, unit, f"aiodag.{key}", {label: f"{turn}.{key}" for label, turn in _SERVERS.items()}, least)


def _tenfold(work: str, key: str, base: str) -> Row:
    return Row(work, "µs", f"own.{key}_10", {base: f"own.{key}_1"}, most=12)


def _own(work: str, unit: str, key: str, baseline: str, **target: float) -> Row:
    return Row(work, unit, f"own.{key}", {baseline: f"own.{key}_baseline"}, **target)


ROWS = {
    "process": [
        _beside_graphs("p50, small dict, 1 stage", "µs", "small_1", 12),
        _beside_graphs("p50, small dict, 3 stages", "µs", "small_3", 10),
        Row(
            "p50, 1 stage, against a blocking call", "µs", "aiodag.small_1", {f"{_GRAPHS}, sync": "graphs.blocking"}, 1
        ),
        _beside_graphs("throughput, 3 stages, 32 callers", "/s", "throughput", 28),
        _beside_graphs("p50, 16 KB tensor passed on, 3 stages", "µs", "tensor_16kb", 9),
        _beside_graphs("p50, 4 MB tensor passed on, 3 stages", "µs", "tensor_4mb", 5),
        Row("p50, 3 stages that each make a new 4 MB tensor", "µs", "own.new_tensors", _BARE_COPIES, most=1.15),
        _beside_graphs("p50, 3 stages, 100 requests a second", "µs", "sleeping"),
        _beside_graphs("p50, 3 stages, every core busy", "µs", "crowded"),
        _beside_graphs("p99, 3 stages, every core busy", "µs", "crowded_p99"),
        _beside_graphs("p99, small dict, 3 stages", "µs", "p99"),
        _beside_graphs("CPU for a request, 3 stages, 32 callers", "µs", "cpu"),
        _beside_graphs("idle, 3 stages", "% of a core", "idle"),
        _beside_graphs("an actor's memory", "MB", "memory"),
        _beside_graphs("from `compile` to one actor's first answer", "ms", "start"),
    ],
    "http": [
        _beside_servers("HTTP p50, 3 stages, 1 connection", "µs", "http_p50", 1.5),
        _beside_servers("HTTP p99, 3 stages, 1 connection", "µs", "http_p99"),
        _beside_servers("HTTP, 3 stages, 64 connections", "/s", "http_rate", 1.2),
        Row("streamed items, 3 stages, 32 streams", "/s", "aiodag.items", {"Ray Serve": "serve.items"}, 30),
    ],
    "parts": [
        Row("compiled: p50, on sockets", "µs", "own.sockets_p50", {"uncompiled": "own.uncompiled_p50"}),
        Row("compiled: 32 callers, on sockets", "/s", "own.sockets_rate", {"uncompiled": "own.uncompiled_rate"}),
        Row("rings: p50", "µs", "own.rings_p50", {"compiled, on sockets": "own.sockets_p50"}),
        Row("rings: 32 callers", "/s", "own.rings_rate", {"compiled, on sockets": "own.sockets_rate"}),
        _own("compiled, with rings: HTTP, 64 connections", "/s", "http", "uncompiled"),
        _own("the direct encoding: p50, a 16 KB tensor in a dict", "µs", "direct", "through the pickler"),
        _own("handing on: p50, a 4 MB tensor", "µs", "handover", "each stage keeps it"),
    ],
    "metrics": [
        _own("HTTP p50, 1 connection", "µs", "p50", "`--no-metrics`", most=1.05),
        _own("HTTP, 64 connections", "/s", "rate", "`--no-metrics`", least=0.95),
    ],
    "hosts": [
        _beside_graphs("p50, small dict, 3 stages, 2 nodes", "µs", "small", 7),
        _beside_graphs("p50, 4 MB tensor, 3 stages, 2 nodes", "µs", "tensor_4mb", 3),
        Row("3 stages that sleep 10 ms and pass 1 MB on", "/s", "aiodag.pipeline", least=90),
        Row("a hop, in a chain of 16", "µs", "aiodag.hop_16", {"in a chain of 8": "aiodag.hop_8"}, most=1.5),
        Row("a hop, in a chain of 32", "µs", "aiodag.hop_32", {"in a chain of 8": "aiodag.hop_8"}, most=1.5),
    ],
    "scaling": [
        _tenfold("p50, 30 stages", "stages", "3 stages"),
        _tenfold("CPU for a request, 30 stages, 256 callers", "loaded_stages", "3 stages"),
        _tenfold("p50, fan-out to 30 actors", "fan_out", "to 3"),
        _tenfold("p50, 40 MB through 3 stages", "payload", "4 MB"),
        _tenfold("p50, 320 callers", "callers", "32 callers"),
        _tenfold("250 streams of 100 items at once", "streams", "25 streams"),
    ],
    "costs": [
        Row("p50, four arguments", "µs", "own.several_arguments", {"one argument": "own.one_argument"}, most=1.3),
        Row("eight idle actors and their driver", "% of a core", "own.idle_percent", most=1),
        Row("CPU for a hop at 100 requests a second", "µs", "own.hop_cpu", most=500),
        Row("from `compile` to a local actor's first answer", "s", "own.start_seconds", most=1),
        Row("that actor's memory", "MB", "own.actor_megabytes", most=60),
        Row("growth of the driver and three actors over a million requests", "MB", "own.growth_megabytes", most=5),
    ],
    "changes": [
        _own("4 replicas of a stage that sleeps, after `scale`", "/s", "replicas", "1 replica", least=3.8),
        Row("from a tenfold spike to ten replicas, beyond their start-up", "s", "own.spike_seconds", most=2),
        Row("changes of the count in 20 s of steady load", "times", "own.flaps", most=0),
        Row("failures after a second, with one of two replicas broken", "%", "own.failed_percent", most=5),
        _own("a flow that computes, `--workers 2`", "/s", "front_ends", "one front end", least=1.7),
    ],
    "live": [
        _own("a chunk's round trip over a WebSocket, 3 stages", "µs", "chunk", "a POST", most=1),
        Row("p99 of that, for 200 sockets at 10 chunks a second", "ms", "own.sockets_p99", most=100),
        _own("an urgent request's longest latency, at five times the load", "ms", "urgent", "with no load", most=2),
        _own("16 items through 4 replicas that sleep, with `spread()`", "ms", "spread", "without", least=3.5),
    ],
    "overload": [
        Row("goodput, offered five times the peak", "/s", "own.goodput", {"the peak": "own.peak"}, 0.8),
        Row("longest latency", "ms", "own.longest", {"a full queue at the peak rate": "own.queue"}, most=1.5),
    ],
    "tensors": [
        _own("4 MB transfer, one at a time", "µs", "transfer", "torch.distributed", most=1.25),
        Row("4 MB transfer, 4 in flight", "µs", "own.overlapped", {"the same": "own.transfer_baseline"}, most=1.25),
        _own("4 MB allreduce, 2 ranks", "µs", "allreduce", "torch.distributed", most=1.25),
        _own("a request through a barrier of 3 actors", "µs", "barrier", "the 3-stage echo", most=3),
    ],
    "models": [
        Row("tokens, 16 clients", "/s", "language.loaded", _ENGINES, 1.4),
        Row("tokens, 1 client", "/s", "language.alone", {"`generate()`": "language.alone_generate"}, 1.1),
        Row("tokens, 1 client", "/s", "language.alone", {"llama.cpp": "language.alone_llama"}, 0.8),
        Row("tokens, 16 clients, 2 stages", "/s", "language.loaded_staged", _ENGINES),
        Row("tokens, 1 client, 2 stages", "/s", "language.alone_staged", {"llama.cpp": "language.alone_llama"}),
        Row("first token, 1,000 tokens seen before", "ms", "language.seen", {"unseen": "language.unseen"}, 10),
        Row(
            "embed, search and rerank, p50 at 1 client", "ms", "retrieval.p50", {"Ray Serve": "retrieval.p50_serve"}, 1
        ),
        Row("embed, search and rerank, 32 clients", "/s", "retrieval.rate", {"Ray Serve": "retrieval.rate_serve"}, 1),
        _own("embeddings, 32 clients", "/s", "embeddings", "unbatched", least=1.5),
        _own("a query's longest latency beside 1,000 texts", "ms", "query", "one batch of them", most=3),
    ],
    "gpu": [
        _own("64 MB by CUDA IPC", "µs", "cuda_ipc", "through the host", least=10),
        _own("64 MB by NCCL, one at a time", "µs", "transfer", "torch.distributed", most=1.25),
        Row("64 MB by NCCL, 4 in flight", "µs", "own.overlapped", {"the same": "own.transfer_baseline"}),
        _own("64 MB allreduce, 2 ranks", "µs", "allreduce", "torch.distributed", most=1.25),
        _own("tokens, 1 client, bfloat16", "/s", "alone", "`generate()`"),
        _own("tokens, 16 clients, bfloat16", "/s", "loaded", "`generate()` on one batch"),
    ],
}
