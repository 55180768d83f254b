"""Makes existing Ray actors bindable. `__ray_call__` is not among Ray's stable APIs, and is used only here."""

from __future__ import annotations

import concurrent.futures
import inspect
import logging
import weakref
from dataclasses import dataclass
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.actors import Actor, ActorOptions, Blueprint, Method
from aiodag.graph.batching import Batching, batching_of
from aiodag.graph.functions import Kind, kind_of, resolve_annotation
from aiodag.graph.misuse import NoSuchMethodError

OBSTACLES = "it waits for resources, is starting, or is busy with other calls"
_NOTICE_SECONDS = 5
_ANSWER_SECONDS = 55

_attached: weakref.WeakValueDictionary[str, AttachedActor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Description:
    kind: Kind
    signature: inspect.Signature
    batching: Batching | None


class AttachedMethod(Method):
    def __init__(self, actor: Actor, name: str, description: _Description) -> None:
        self.actor = actor
        self.name = name
        self.kind = description.kind
        self.signature = description.signature
        self.function = _describe
        """It only lends a scope to annotations, which have been resolved already."""
        self._batching = description.batching

    @property
    def batching(self) -> Batching | None:
        return self._batching


class AttachedActor(Actor):
    def __init__(self, handle: Any, name: str, gpus: int, methods: dict[str, _Description]) -> None:
        super().__init__(
            Blueprint(type(name, (), {}), (), {}), ActorOptions(num_gpus=gpus), (handle._actor_id.hex(), 0, 1)
        )
        self._handle = handle
        self._methods = methods

    def __getattr__(self, name: str) -> Method:
        if name not in self._methods:
            raise NoSuchMethodError(f"{self} has no method {name!r}")
        return AttachedMethod(self, name, self._methods[name])


def attach(handle: Any) -> Any:
    """Makes a live Ray actor's methods bindable. aiodag must be installed on that actor's node.

    It blocks until the actor has answered one call. On a loop that serves others, call it through `asyncio.to_thread`,
    or first await `handle.__ray_ready__.remote()`.

    Ray still owns the actor. Closing the graph leaves it alive, and it comes back after a death only if Ray's
    `max_restarts` says so. It cannot be scaled. `call_timeout` fails its requests but kills nothing, so later calls
    wait until the stuck one returns.

    - A `def` or a generator that a graph calls runs on a thread of aiodag's, one call at a time. It may overlap a
      `.remote()` call, so guard what both change with a lock.
    - That thread does not see the constructor's thread-locals. torch's grad mode, its current device and its current
      stream are among those, so set them in the method.
    - An `async def` runs on the actor's own loop, or on that of its concurrency group. So it shares locks, queues and
      events with `.remote()` calls.

    Args:
        handle: This is what `Class.remote()` gives.

    Raises:
        GraphError: The actor is dead, or has not answered within a minute.
    """
    import ray

    if not isinstance(handle, ray.actor.ActorHandle):
        raise GraphError(f"attach takes a Ray actor's handle, as `Class.remote()` gives; not {type(handle).__name__}")
    if (actor := _attached.get(key := handle._actor_id.hex())) is None:
        try:
            actor = _attached[key] = AttachedActor(handle, *_description_of(handle))
        except ray.exceptions.RayError as error:
            raise GraphError(f"{handle} cannot be attached: {error}") from error
    return actor


def call_in(handle: Any, function: Any, *args: Any) -> Any:
    # Without retries, Ray fails a call to an actor that is restarting, where it should wait.
    return handle.__ray_call__.options(max_task_retries=-1).remote(function, *args)


def _description_of(handle: Any) -> Any:
    answer = call_in(handle, _describe).future()
    if not concurrent.futures.wait([answer], _NOTICE_SECONDS).done:
        logging.getLogger("aiodag").warning("%s has not answered yet: %s", handle, OBSTACLES)
        if not concurrent.futures.wait([answer], _ANSWER_SECONDS).done:
            advice = "wait for it first, with ray.get(handle.__ray_ready__.remote())"
            raise GraphError(f"{handle} did not answer in time: {OBSTACLES}. If that is expected, {advice}")
    return answer.result()


def _describe(instance: Any) -> tuple[str, int, dict[str, _Description]]:
    """This runs in the actor. Its class stays there, with whatever globals that refers to."""
    import ray

    methods = {}
    for name, function in inspect.getmembers(type(instance), inspect.isroutine):
        if (name == "__call__" or not name.startswith("__")) and hasattr(function, "__code__"):
            signature = inspect.signature(getattr(instance, name))
            parameters = [
                each.replace(annotation=resolve_annotation(function, each.annotation))
                for each in signature.parameters.values()
                if each.name != "_ray_trace_ctx"
            ]
            result = resolve_annotation(function, signature.return_annotation)
            description = _Description(
                kind_of(function), inspect.Signature(parameters, return_annotation=result), batching_of(function)
            )
            methods[name] = description
    return type(instance).__name__, len(ray.get_gpu_ids()), methods
