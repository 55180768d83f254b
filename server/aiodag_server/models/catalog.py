"""From the `--model` flags to flows by name."""

from collections.abc import Sequence
from typing import Any

from aiodag_server.models import checkpoints
from aiodag_server.models.encoding import embedding_flow, reranking_flow
from aiodag_server.models.generation import LanguageModel


def load_models(
    models: Sequence[str], stages: int, dtype: str, kv_cache_tokens: int | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The flows, numbered on repeats of a kind, and the name of the flow that each model's own name stands for."""
    kinds = {model: checkpoints.kind_of(model) for model in models}
    actors = sum(stages if kind == "language" else 1 for kind in kinds.values())
    graphs: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    for index, (model, kind) in enumerate(kinds.items(), 1):
        if kind == "language":
            language = LanguageModel(model, stages, dtype, kv_cache_tokens=kv_cache_tokens, actors_in_all=actors)
            flows = {"generate": language.generate, "chat": language.chat}
        elif kind == "embedding":
            flows = {"embed": embedding_flow(model, dtype, actors_in_all=actors)}
        else:
            flows = {"rerank": reranking_flow(model, dtype, actors_in_all=actors)}
        count = list(kinds.values())[:index].count(kind)
        flows = {name if count == 1 else f"{name}_{count}": flow for name, flow in flows.items()}
        graphs |= flows
        # Also `generate`, which by itself reports no usage.
        aliases |= dict.fromkeys([model, *flows], list(flows)[-1])
    return graphs, aliases
