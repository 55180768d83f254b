"""What can be set on a service. Each is a keyword of `create_app` and `router`, and a flag of `aiodag serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    launcher: str = "auto"
    max_inflight: int = 256
    max_queued: int = 1024
    max_body_bytes: int = 64 << 20
    timeout: float | None = None
    drain_timeout: float = 30.0

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a number of seconds above 0, not {self.timeout}")
        for name in ("max_body_bytes", "drain_timeout"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} cannot be {getattr(self, name)}: it must be 0 or more")
