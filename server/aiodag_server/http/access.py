"""Refuses the requests that lack the API key, and the WebSockets that another site's page has opened."""

from __future__ import annotations

import base64
import binascii
import contextlib
import hashlib
import hmac
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from aiodag_server.http.problems import Problem

ErrorReply = Callable[[Problem], Response]

PROBES = frozenset(("/healthz", "/readyz", "/health", "/v2/health/live", "/v2/health/ready"))

SUBPROTOCOL = "aiodag"
_KEY_SUBPROTOCOL = "aiodag.key."
"""A browser can set no header on a WebSocket, so it offers this with the key in hexadecimal after it."""

_ADMIN_PATH = re.compile(r"/graphs/[^/]+/actors/.+")
_SCHEME = Depends(HTTPBearer(scheme_name="apiKey", description="The server's API key", auto_error=False))
"""This dependency checks nothing. It only shows the key in OpenAPI."""


class Guard:
    """A guard checks requests for the API key. If it has no key, it admits everyone."""

    def __init__(self, key: str | None, admin_key: str | None = None) -> None:
        # Digests are compared, so that the time taken does not even tell a key's length.
        self._digest, self._admin_digest = (
            None if each is None else hashlib.sha256(each.strip().encode()).digest() for each in (key, admin_key)
        )

    def admits(self, scope: Scope) -> bool:
        return not self._digest or _carries(scope, self._digest)

    def admits_admin(self, scope: Scope) -> bool:
        return bool(self._admin_digest and _carries(scope, self._admin_digest))

    def _is_for_admin(self, scope: Scope) -> bool:
        """The admin's route checks its own key."""
        return bool(self._admin_digest and scope.get("method") == "PUT" and _ADMIN_PATH.fullmatch(route_path(scope)))

    def route_class(self, error_reply: ErrorReply) -> type[APIRoute]:
        """Return a class of routes that check the key themselves, so that they are safe in any app."""
        if not self._digest:
            return APIRoute
        admits = self.admits

        class GuardedRoute(APIRoute):
            def __init__(self, *args: Any, dependencies: Any = None, **options: Any) -> None:
                super().__init__(*args, dependencies=[*(dependencies or ()), _SCHEME], **options)

            def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
                handle = super().get_route_handler()

                async def guarded(request: Request) -> Response:
                    return await handle(request) if admits(request.scope) else _refusal(request.scope, error_reply)

                return guarded

        return GuardedRoute

    def middleware(self, app: ASGIApp, error_reply_for: Callable[[Scope], ErrorReply]) -> ASGIApp:
        """Guard a whole app except its probes. That covers the docs, routes that are added later, and unknown paths."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            is_open = scope["type"] == "lifespan" or route_path(scope) in PROBES or self._is_for_admin(scope)
            if is_open or self.admits(scope):
                await app(scope, receive, send)
            elif scope["type"] == "websocket":
                await refuse_socket(scope, send, _refusal(scope, error_reply_for(scope)))
            else:
                await _refusal(scope, error_reply_for(scope))(scope, receive, send)

        return guarded


def route_path(scope: Scope) -> str:
    """Return the path within the app, wherever the app is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def _matches(key: bytes, digest: bytes) -> bool:
    return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), digest)


def _carries(scope: Scope, digest: bytes) -> bool:
    for name, value in scope["headers"]:
        if name == b"authorization":
            value = _credentials(value, scope)
        elif name != b"x-api-key":
            continue
        if _matches(value, digest):
            return True
    for offered in scope.get("subprotocols", ()):
        if offered.startswith(_KEY_SUBPROTOCOL):
            with contextlib.suppress(ValueError):
                return _matches(bytes.fromhex(offered.removeprefix(_KEY_SUBPROTOCOL)), digest)
    return False


def _credentials(header: bytes, scope: Scope) -> bytes:
    scheme, _, credentials = header.strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials
    # A browser adds Basic credentials to any page's requests, so they must not be able to run a graph.
    if scheme.lower() == b"basic" and scope.get("method") in ("GET", "HEAD"):
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except binascii.Error:
            pass
    return b""


def missing_key() -> Problem:
    detail = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
    return Problem(401, detail, code="invalid_api_key")


async def refuse_socket(scope: Scope, send: Send, reply: Response) -> None:
    """Answer the handshake with this reply. A server that cannot do so answers 403."""
    if "websocket.http.response" not in scope.get("extensions", {}):
        await send({"type": "websocket.close", "code": 1008})
        return
    await send({"type": "websocket.http.response.start", "status": reply.status_code, "headers": reply.raw_headers})
    await send({"type": "websocket.http.response.body", "body": reply.body})


def check_origin(scope: Scope, allowed: Sequence[str]) -> None:
    """A browser lets any page open a WebSocket, and read what comes back. So the server must keep to CORS itself."""
    headers = dict(scope["headers"])
    if (origin := headers.get(b"origin", b"").decode("latin-1")) == "":
        return
    scheme, _, place = origin.lower().partition("://")
    default_port = ":443" if scheme == "https" else ":80"
    host = headers.get(b"host", b"").decode("latin-1").lower()
    if place.removesuffix(default_port) == host.removesuffix(default_port):
        return
    app: Any = scope.get("app")
    allowed = [*allowed, *getattr(getattr(getattr(app, "state", None), "aiodag_settings", None), "cors_origins", ())]
    rules = [each for each in getattr(app, "user_middleware", ()) if each.cls is CORSMiddleware]
    if {"*", origin}.isdisjoint(allowed) and not any(
        CORSMiddleware(app, *each.args, **each.kwargs).is_allowed_origin(origin) for each in rules
    ):
        raise Problem(403, f"pages from {origin[:200]!r} may not open a WebSocket here: allow them with --cors-origin")


def _refusal(scope: Scope, error_reply: ErrorReply) -> Response:
    reply = error_reply(missing_key())
    reply.raw_headers.append((b"www-authenticate", b'Bearer realm="aiodag"'))
    # This makes a browser ask for a password, which a page that asks for the key itself does not want.
    if scope.get("method") == "GET" and all(name != b"x-requested-with" for name, _ in scope["headers"]):
        reply.raw_headers.append((b"www-authenticate", b'Basic realm="aiodag"'))
    return reply
