"""Hugging Face models become actors and flows here, for `aiodag serve --model` or as parts of your own graphs."""

import importlib
from typing import Any

_HOMES = {
    "Embedder": "encoding",
    "LanguageModel": "generation",
    "Pipeline": "predicting",
    "Reranker": "encoding",
    "embedding_flow": "encoding",
    "reranking_flow": "encoding",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On first use, because each actor imports this package too, and needs only its own part.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
