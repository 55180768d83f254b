"""Serves the console's files. They hold no secret, so they need no key: the page asks for it."""

import functools
from collections.abc import Callable
from importlib import resources
from pathlib import PurePath

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from aiodag_server.http.access import route_path

DESCRIPTION = "Shows the console, which is also at `/console`."
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # The browser then refuses innerHTML and its like.
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Return the body and the media type at each path."""
    files = {
        f"/console/{file.name}": (file.read_bytes(), media_type)
        for file in (resources.files(__name__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }
    # The page's relative URLs lead to the same places from both of its paths.
    files["/"] = files["/console"] = files.pop("/console/index.html")
    return files


def middleware(app: ASGIApp, has_route: Callable[[Scope], bool]) -> ASGIApp:
    """It is no route, so that a route which is added later wins, and stays behind the key."""
    files = _files()

    async def with_console(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and (file := files.get(route_path(scope))) and not has_route(scope):
            body, media_type = file
            await Response(body, headers=_HEADERS, media_type=media_type)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return with_console
