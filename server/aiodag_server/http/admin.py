"""Serves the route that changes an actor's replicas. It exists only if there is an admin key."""

import dataclasses
import functools
from typing import Any

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute

import aiodag
from aiodag import hosting
from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats
from aiodag_server.http.problems import Problem, logger
from aiodag_server.http.replies import endpoint, json_reply, problem_reply
from aiodag_server.http.service import Service

_EXAMPLE = '{"replicas": 3}'
_DESCRIPTION = (
    f"Sets an actor's replicas to the count in a body such as `{_EXAMPLE}`, and answers once they serve. "
    'An object such as `{"min": 1, "max": 8}` in the place of the count begins autoscaling. '
    "The route exists only with `--admin-key`, and takes that key alone. The change goes on if the client disconnects. "
    "A wrong key gets a 401, an unknown graph or actor a 404, and a wrong count a 422. "
    "An actor that cannot have replicas, or for which there is no room, gets a 409. "
    "A replica that fails to start gets a 500 with the cause."
)
_RULE = [each.name for each in dataclasses.fields(aiodag.Autoscale)]
_OPERATION = {
    "security": [{"apiKey": []}],
    "parameters": [
        {"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in ("name", "actor")
    ],
    "requestBody": {
        "required": True,
        "content": {
            formats.JSON: {
                "schema": {"type": "object", "properties": {"replicas": {"type": ["integer", "object"]}}},
                "example": {"replicas": 3},
            }
        },
    },
}


def add_route(router: APIRouter, service: Service) -> None:
    if service.settings.admin_key is not None:
        router.add_api_route(
            "/graphs/{name}/actors/{actor:path}",
            endpoint(functools.partial(_scale, service), service.tracker, problem_reply),
            methods=["PUT"],
            name="scale",
            summary="Set an actor's replicas, with the admin key",
            description=_DESCRIPTION,
            openapi_extra=_OPERATION,
            route_class_override=APIRoute,
        )


async def _scale(service: Service, context: RequestContext) -> Response:
    """The change outlasts its client, because a proxy may give up before a large model has loaded."""
    if not service.guard.admits_admin(context.scope):
        detail = "the admin key is missing or wrong: send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
        raise Problem(401, detail, headers=[(b"www-authenticate", b'Bearer realm="aiodag admin"')])
    service.tracker.check_open()
    served, actor = service.find(context.scope["path_params"]["name"]), context.scope["path_params"]["actor"]
    if actor not in (names := served.dag.plan.all_actors.values()):
        raise Problem(404, f"{served.name} has no actor named {actor!r}; it has these: {', '.join(names) or 'none'}")
    replicas = _replicas(service.tracker.decoder.decode(await context.read_body(), formats.JSON))
    if not served.dag.is_open:
        raise served.not_running()
    try:
        await served.dag.scale(actor, replicas)
    except aiodag.ClosedError:
        raise
    except aiodag.GraphError as error:
        raise Problem(409, str(error)) from None
    except Exception as error:
        logger.error("%s of %s could not be scaled", actor, served.name, exc_info=error)
        raise Problem(500, f"a replica of {actor} could not start: {type(error).__name__}: {error}") from None
    stats = (await hosting.current_stats(served.dag)).actors.get(actor)
    wanted, ready = (stats.wanted_replicas, stats.ready_replicas) if stats else (0, 0)
    return json_reply({"graph": served.name, "actor": actor, "replicas": wanted, "ready": ready})


def _replicas(body: Any) -> int | aiodag.Autoscale:
    if not (isinstance(body, dict) and body.keys() == {"replicas"}):
        raise Problem(422, f'the body must be an object with "replicas" and nothing else, such as {_EXAMPLE}')
    try:
        if isinstance(replicas := body["replicas"], dict):
            if unknown := replicas.keys() - _RULE:
                raise Problem(422, f"replicas has no {min(unknown)[:100]!r}; it takes {', '.join(_RULE)}")
            return aiodag.Autoscale(**replicas)
        hosting.check_count("replicas", replicas, 0)
    except aiodag.GraphError as error:
        raise Problem(422, str(error)[:1000]) from None
    return int(replicas)
