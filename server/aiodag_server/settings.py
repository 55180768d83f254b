"""Each setting of a service is a keyword of `create_app` and `router`, and a flag of `aiodag serve`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\sA-Z/*?#]+")


@dataclass(frozen=True)
class Settings:
    """`create_app` and `router` take these as keywords. Each means what the flag of `aiodag serve` does."""

    launcher: str = "auto"
    max_inflight: int = 256
    max_queued: int = 1024
    max_body_bytes: int = 64 << 20
    timeout: float | None = None
    drain_timeout: float = 30.0
    retries: int = 0
    call_timeout: float | None = None
    max_queued_bytes: int = 1 << 30
    max_nesting: int = 100
    max_tensor_bytes: int = 256 << 20
    body_timeout: float = 60.0
    stall_timeout: float = 60.0
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    metrics: bool = True
    max_containers: int = 1 << 21
    admin_key: str | None = field(default=None, repr=False)
    max_image_pixels: int = 1 << 26

    def __post_init__(self) -> None:
        for name in ("timeout", "call_timeout", "body_timeout", "stall_timeout"):
            if (seconds := getattr(self, name)) is not None and not seconds > 0:
                raise ValueError(f"{name} must be a number of seconds above 0, not {seconds}")
        sizes = (
            "max_body_bytes",
            "max_queued_bytes",
            "max_tensor_bytes",
            "max_nesting",
            "max_containers",
            "max_image_pixels",
        )
        for name in (*sizes, "drain_timeout"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} cannot be {getattr(self, name)}: it must be 0 or more")
        for name in sizes:  # Compiled code takes only whole numbers, and a limit may be given as 1e6 or as infinity.
            object.__setattr__(self, name, int(min(getattr(self, name), sys.maxsize)))
        for name in ("timeout", "body_timeout", "stall_timeout"):
            object.__setattr__(self, name, getattr(self, name) and float(getattr(self, name)))
        for name, key in (("API", self.api_key), ("admin", self.admin_key)):
            if key is not None and not re.fullmatch(r"[ -~]+", key.strip()):
                raise ValueError(f"the {name} key must be one line of printable ASCII, and not empty")
        if self.admin_key and self.admin_key.strip() == (self.api_key or "").strip():
            raise ValueError("the admin key must differ from the API key, or every client could scale the service")
        if isinstance(self.cors_origins, str):
            raise ValueError(f"cors_origins is a list, such as [{self.cors_origins!r}]")
        for origin in self.cors_origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"{origin!r} would match no browser's request: a CORS origin is *, or a scheme and a host in "
                    "lower case with no path, such as https://app.example:8443"
                )
