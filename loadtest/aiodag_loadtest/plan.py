"""A plan says where to send what, how fast, and what counts as good. Times are in seconds."""

from dataclasses import dataclass, field

from yarl import URL


class UsageError(Exception):
    """Something that the user gave cannot be used. The message names it."""


@dataclass(frozen=True)
class Target:
    url: URL
    method: str
    headers: dict[str, str] = field(repr=False)
    bodies: list[bytes | None] = field(repr=False)
    secrets: list[str] = field(repr=False)
    needs_end_marker: bool

    @property
    def public_url(self) -> str:
        return str(self.url.with_user(None).with_query(None).with_fragment(None))

    def redact(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


@dataclass(frozen=True)
class Load:
    rate: float | None
    """It is None in a closed loop, which has a concurrency instead."""
    concurrency: int | None
    arrivals: str
    shape: tuple[float, ...]
    """Multiples of the rate, for equal parts of the duration."""
    duration: float
    warmup: float
    timeout: float
    disconnect: float
    disconnect_after: float
    processes: int
    seed: int


@dataclass(frozen=True)
class Objectives:
    limits: dict[str, float]
    """One request may take at most this long, by the name of the measure."""
    attainment: float | None
    """This share of requests must succeed within every limit. It is None if the run is not judged."""


@dataclass(frozen=True)
class Plan:
    target: Target
    load: Load
    objectives: Objectives
