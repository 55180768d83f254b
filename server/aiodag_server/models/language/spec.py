"""Says what a declared language model is, for its engine and for each of its stages."""

from dataclasses import dataclass
from pathlib import Path

from aiodag_server.models.hardware import Hardware


@dataclass(frozen=True)
class Spec:
    """Every actor of a model is built from all of it. So an update replaces all of them or none.

    A stage that was kept would have two engines writing to its cache.
    """

    folder: Path
    context: int
    vocabulary: int
    long_after: int | None
    """A sequence with more tokens than this has other rotary frequencies."""
    cuts: tuple[int, ...]
    """A stage has the layers from its cut to the next."""
    hardware: tuple[Hardware, ...]
    """There is one for each stage."""
    actors_in_all: int
    kv_cache_tokens: int | None
    options: str
    """It describes the actors' options."""

    @property
    def stages(self) -> int:
        return len(self.hardware)
