"""Serves aiodag graphs over HTTP."""

from typing import TYPE_CHECKING, Any

from aiodag import native

native.activate(__file__)

if TYPE_CHECKING:
    from aiodag_server.app import create_app, respond, router

__all__ = ["create_app", "respond", "router"]


def __getattr__(name: str) -> Any:
    # On first use, because a model's actors import this package too, and have no use for FastAPI.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import aiodag_server.app as app

    return getattr(app, name)
