"""A model's actor is declared as any other is, but by the model's name. That decides its default options."""

from pathlib import Path
from typing import Any, Self

from transformers import AutoConfig

import aiodag
from aiodag_server.models.hardware import Allocation, Device, choose_hardware

_SMALL_SHARE = 0.01
"""A model takes this much of a GPU if nothing says what stands beside it, so that the others fit too."""


class ModelClass:
    """It stands for an actor class, and has `options` and `bind` as one does."""

    def __init__(self, options: dict[str, Any] | None = None, allocation: Allocation | None = None) -> None:
        self._options, self._allocation = options or {}, allocation

    def options(self, **changes: Any) -> Self:
        """Gives the model's class with other actor options, as in `Embedder.options(replicas=2)`.

        Args:
            **changes: These are any actor options but `ranks`. `num_gpus` and `threads` replace those that aiodag would
                choose.
        """
        aiodag.actor(**self._options | changes)  # It refuses a wrong one.
        if changes.get("ranks", 1) != 1:
            raise aiodag.GraphError("only a language model can be split over ranks: give this one replicas")
        return type(self)(self._options | changes, self._allocation)

    def _declare(
        self, actor_class: Any, folder: Path, dtype: str, device: Device, actors_in_all: int | None, *arguments: Any
    ) -> Any:
        replicas = self._options.get("replicas", 1)
        try:
            config = AutoConfig.from_pretrained(folder)
        except ValueError as error:
            raise aiodag.GraphError(f"transformers cannot read {folder}: {str(error).splitlines()[0]}") from None
        hardware = choose_hardware(
            config,
            dtype,
            actors_in_all or getattr(replicas, "max", replicas),
            allocation=self._allocation,
            device=device,
            options=self._options,
            most_gpus=1.0 if actors_in_all else _SMALL_SHARE,
        )[0]
        return actor_class.options(**self._options | hardware.options).bind(folder, hardware, *arguments)
