"""Turns the `--model` flags into flows by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiodag_server.errors import UsageError
from aiodag_server.models.checkpoints import Kind, fetch, kind_of, weight_files
from aiodag_server.models.encoding import embedding_flow, reranking_flow
from aiodag_server.models.generation import LanguageModel
from aiodag_server.models.hardware import Allocation, Resources, find_resources
from aiodag_server.models.spreading import Demand, Share, shares_in_any_order, shares_in_order


def load_models(
    models: Sequence[str],
    stages: int,
    dtype: str,
    kv_cache_tokens: int | None,
    launcher: str = "auto",
    *,
    is_shared: bool = False,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the flows by name, and the flow that each model's name stands for. Repeats of a kind are numbered."""
    kinds = {model: kind_of(model) for model in models}
    for model in [model for model, kind in kinds.items() if is_shared and kind == "language"]:
        raise UsageError(f"--workers does not combine with the language model {model}, whose KV cache has one owner")
    actors = {model: stages if kind == "language" else 1 for model, kind in kinds.items()}
    allocations = _allocate(kinds, actors, find_resources(launcher))
    graphs: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    for index, (model, kind) in enumerate(kinds.items(), 1):
        beside: dict[str, Any] = {"actors_in_all": sum(actors.values()), "_allocation": allocations[model]}
        if kind == "language":
            language = LanguageModel(model, stages, dtype, kv_cache_tokens=kv_cache_tokens, **beside)
            flows = {"generate": language.generate, "chat": language.chat}
        elif kind == "embedding":
            flows = {"embed": embedding_flow(model, dtype, **beside)}
        else:
            flows = {"rerank": reranking_flow(model, dtype, **beside)}
        count = list(kinds.values())[:index].count(kind)
        flows = {name if count == 1 else f"{name}_{count}": flow for name, flow in flows.items()}
        graphs |= flows
        # Also `generate`, which by itself reports no usage.
        aliases |= dict.fromkeys([model, *flows], list(flows)[-1])
    return graphs, aliases


def _allocate(kinds: Mapping[str, Kind], actors: Mapping[str, int], resources: Resources) -> dict[str, Allocation]:
    """`actors` says how many actors each model has."""
    if not resources.gpus:  # Sizes matter only on GPUs, and reading them asks the Hub once more.
        return {model: Allocation(resources, [Share(0, 0)] * count) for model, count in actors.items()}
    demands = []
    for model, kind in kinds.items():
        size = sum(path.stat().st_size for path in weight_files(fetch(model, kind)))
        demands += [Demand(max(1, size) / actors[model], kind == "language")] * actors[model]
    spread = shares_in_any_order if resources.is_on_ray else shares_in_order
    shares = iter(spread(demands, resources.gpus))
    return {model: Allocation(resources, [next(shares) for _ in range(count)]) for model, count in actors.items()}
