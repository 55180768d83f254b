"""Turns the `--model` flags into flows by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiodag_server.errors import UsageError
from aiodag_server.models.checkpoints import Kind, fetch, kind_of, weight_files
from aiodag_server.models.hardware import Allocation, Device, Resources, find_resources
from aiodag_server.models.spreading import Demand, Share, shares_in_any_order, shares_in_order


@dataclass(frozen=True)
class _Flags:
    stages: int
    dtype: str
    kv_cache_tokens: int | None
    replicas: int
    ranks: int
    threads: int | None
    task: str | None

    def layout(self, kind: Kind) -> tuple[int, int]:
        """Return a model's count of stages, and of ranks in each."""
        return (self.stages, self.ranks) if kind == "language" else (1, 1)


def load_models(
    models: Sequence[str],
    stages: int,
    dtype: str,
    kv_cache_tokens: int | None,
    launcher: str = "auto",
    *,
    replicas: int = 1,
    ranks: int = 1,
    threads: int | None = None,
    device: Device = "auto",
    task: str | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the flows by name, and the flow that each model's name stands for. Repeats of a name are numbered."""
    flags = _Flags(stages, dtype, kv_cache_tokens, replicas, ranks, threads, task)
    kinds: dict[str, Kind] = {model: kind_of(model) for model in models}
    if task is not None and "pipeline" not in kinds.values():
        kinds = dict.fromkeys(kinds, "pipeline")
    if ranks > 1 and "language" not in kinds.values():
        raise UsageError("--ranks splits a language model of the engine's, and none of these is one: try --replicas")
    allocations = _allocate(kinds, flags, find_resources(launcher, device))
    processes = replicas * sum(count * each for count, each in map(flags.layout, kinds.values()))
    graphs: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for model, kind in kinds.items():
        flows = _flows(model, kind, flags, allocations[model], processes)
        counts.update(flows.keys())
        flows = {name if counts[name] == 1 else f"{name}_{counts[name]}": flow for name, flow in flows.items()}
        graphs |= flows
        # Also `generate`, which by itself reports no usage.
        aliases |= dict.fromkeys([model, *(flows if kind == "language" else ())], list(flows)[-1])
    return graphs, aliases


def _flows(model: str, kind: Kind, flags: _Flags, allocation: Allocation, processes: int) -> dict[str, Any]:
    """Each kind is imported only if it is served, because that takes seconds."""
    options = {} if flags.threads is None else {"threads": flags.threads}
    if kind == "language":
        from aiodag_server.models.generation import LanguageModel

        language = LanguageModel(
            *(model, flags.stages, flags.dtype),
            ranks=flags.ranks,
            replicas=flags.replicas,
            kv_cache_tokens=flags.kv_cache_tokens,
            actors_in_all=processes,
            _allocation=allocation,
            _options=options,
        )
        return {"generate": language.generate, "chat": language.chat}
    options["replicas"] = flags.replicas
    if kind == "pipeline":
        from aiodag_server.models import predicting
        from aiodag_server.models.pipelines.tasks import SPEECH, find_task

        task = find_task(model, folder := fetch(model, kind), flags.task)
        # By its folder, so that the Hub is not asked again.
        actor = predicting.PipelineClass(options, allocation).bind(
            str(folder), task, flags.dtype, actors_in_all=processes
        )
        flows = {"predict": predicting.flow_of_pipeline(actor, task)}
        return flows | {"transcribe": predicting.flow_of_transcriber(actor)} if task == SPEECH else flows
    from aiodag_server.models import encoding

    declaring = (encoding.EmbedderClass if kind == "embedding" else encoding.RerankerClass)(options, allocation)
    actor = declaring.bind(model, flags.dtype, actors_in_all=processes)
    if kind == "embedding":
        return {"embed": encoding.flow_of_embedder(actor)}
    return {"rerank": encoding.flow_of_reranker(actor)}


def _allocate(kinds: Mapping[str, Kind], flags: _Flags, resources: Resources) -> dict[str, Allocation]:
    if not resources.gpus:  # Sizes matter only on GPUs, and reading them asks the Hub once more.
        return {model: Allocation(resources, [Share(0, 0)] * flags.layout(kind)[0]) for model, kind in kinds.items()}
    demands: list[Demand] = []
    owners: list[tuple[str, int]] = []
    for model, kind in kinds.items():
        size = sum(path.stat().st_size for path in weight_files(fetch(model, kind)))
        stages, ranks = flags.layout(kind)
        owners += [(model, stage) for _ in range(flags.replicas) for stage in range(stages) for _ in range(ranks)]
        demands += [Demand(max(1, size) / (stages * ranks), kind == "language")] * (len(owners) - len(demands))
    spread = shares_in_any_order if resources.is_on_ray else shares_in_order
    # The ranks and replicas of a stage have the same options, so all get the least of their shares.
    least: dict[tuple[str, int], Share] = {}
    for owner, share in zip(owners, spread(demands, resources.gpus), strict=True):
        other = least.get(owner, share)
        least[owner] = Share(min(share.num_gpus, other.num_gpus), min(share.cache, other.cache))
    return {
        model: Allocation(resources, [share for owner, share in least.items() if owner[0] == model]) for model in kinds
    }
