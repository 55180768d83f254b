"""Users declare actors with this module. Nothing starts until a graph that uses one is opened."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, overload

from aiodag.errors import GraphError
from aiodag.graph.autoscale import Autoscale
from aiodag.graph.batching import Batching, batching_of, element_annotation
from aiodag.graph.functions import Kind, kind_of, resolve_annotation
from aiodag.graph.holding import take_out_graphs
from aiodag.graph.misuse import NoSuchMethodError, open_block
from aiodag.graph.nodes import CallNode, State, bind_call, check_signature, nodes_in, placeholders
from aiodag.mistakes import candidates

Origin = tuple[str, int, int]
"""An origin is the module and the line that declared an actor, and how many actors it had declared by then.

A process that imports the module again gets the same origin.
"""

_declarations = itertools.count()


def check_call_timeout(seconds: Any) -> None:
    if seconds is not None and not (type(seconds) in (int, float) and seconds > 0):
        raise GraphError(f"call_timeout must be a number of seconds above 0, or None; not {seconds!r}")


@dataclass(frozen=True)
class ActorOptions:
    """`@aiodag.actor(...)` and `Class.options(...)` take these as keywords."""

    name: str | None = None
    """Errors, plans and metrics show this name. By default it is the class's name, with a number if that repeats. Two
    actors of one graph cannot be given the same name.
    """
    num_cpus: float = 0
    """Ray reserves this many cores for the actor. The other launchers ignore it."""
    num_gpus: float = 0
    """The actor gets this many whole GPUs, or this fraction of one."""
    threads: int = 1
    """torch uses this many threads in the actor."""
    replicas: int | Autoscale = 1
    """This many copies of the actor share the requests. With an `aiodag.Autoscale`, the count follows the load.

    An actor with replicas cannot take part in a collective or a barrier. Nor can it use the `nccl`, `gloo` and
    `cuda_ipc` transports, because those join fixed processes. It can have `ranks`.
    """
    ranks: int = 1
    """The actor is this many processes, which run each call together. Their default `torch.distributed` group is formed
    before the constructor runs. Its methods must be plain `def`s, and it needs the local or the Ray launcher.
    """
    max_restarts: int | None = None
    """Each replica is restarted at most this often after a death. None and -1 mean that there is no limit."""
    call_timeout: float | None = None
    """A call that runs for more than this many seconds counts as stuck, and the actor is restarted."""
    ray_options: Mapping[str, Any] | None = None
    """These options are handed to Ray as they are. The other launchers ignore them, and log a warning that names them.
    """
    health_interval: float = 10
    """This many seconds pass between two calls of the actor's `check_health`."""
    scalable: bool = True
    """If it is false, the actor never has a second replica, and `Dag.scale` refuses to add one."""

    def __post_init__(self) -> None:
        check_call_timeout(self.call_timeout)
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise GraphError(f"name must be a string that is not empty, not {self.name!r}")
        for option in ("num_cpus", "num_gpus"):
            amount = getattr(self, option)
            if not (isinstance(amount, int | float) and 0 <= amount < float("inf")):
                raise GraphError(f"{option} must be a number from 0, not {amount!r}")
        if self.num_gpus > 1 and self.num_gpus % 1:
            raise GraphError(f"num_gpus must be a fraction of one GPU or a whole number, not {self.num_gpus}")
        if not (type(self.health_interval) in (int, float) and 0 < self.health_interval < math.inf):
            raise GraphError(f"health_interval must be a number of seconds above 0, not {self.health_interval!r}")
        for option in ("threads", "ranks", *(() if isinstance(self.replicas, Autoscale) else ("replicas",))):
            if not (type(count := getattr(self, option)) is int and count >= 1):
                raise GraphError(f"{option} must be a whole number from 1, not {count!r}")
        if type(self.scalable) is not bool:
            raise GraphError(f"scalable must be True or False, not {self.scalable!r}")
        if self.has_replicas and not self.scalable:
            raise GraphError(
                f"an actor with scalable=False has one replica, so it cannot have replicas={self.replicas}"
            )
        if not (self.max_restarts is None or (type(self.max_restarts) is int and self.max_restarts >= -1)):
            raise GraphError(
                f"max_restarts must be a whole number, or None or -1 for no limit; not {self.max_restarts!r}"
            )

    @property
    def has_replicas(self) -> bool:
        """Says whether the actor is declared to be anything but one lasting replica."""
        return self.replicas != 1

    def updated(self, changes: Mapping[str, Any]) -> ActorOptions:
        known = [field.name for field in dataclasses.fields(self)]
        for option in changes:
            if option not in known:
                raise GraphError(f"{option!r} is not an actor option{candidates(option, known)}")
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Blueprint:
    """A blueprint says how to build an actor's object."""

    cls: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    open_graphs: Callable[..., Any] | None = None
    """If the actor holds graphs, its worker enters what this gives, and gets them by name."""


class NotCallableError(GraphError, TypeError):
    """It is also a TypeError, as for anything else that cannot be called."""


@dataclass(frozen=True)
class ActorReference:
    """A declared actor becomes this in another process. It is good for naming that actor to `aiodag.barrier`."""

    _origin: Origin
    _label: str

    def __getattr__(self, name: str) -> NoReturn:
        raise NoSuchMethodError(
            f"the actor {self} cannot be called from a method: bind its methods into the graph, "
            "or pass a graph that calls it to this actor's constructor"
        )

    def __repr__(self) -> str:
        return str(vars(self).get("_label"))


class Actor:
    """This is a declared actor. Its attributes are its class's methods, so its own are underscored."""

    def __init__(self, blueprint: Blueprint, options: ActorOptions, origin: Origin) -> None:
        self._blueprint = blueprint
        self._options = options
        self._declared = next(_declarations)
        self._origin = origin

    def _without_graphs(self) -> tuple[Blueprint, dict[str, Any]]:
        """Gives its blueprint with a stand-in for each graph that it holds, and those graphs by name."""
        blueprint = self._blueprint
        args, kwargs, graphs = take_out_graphs(blueprint.cls, blueprint.args, blueprint.kwargs)
        return Blueprint(blueprint.cls, args, kwargs), graphs

    def __getattr__(self, name: str) -> Method:
        return Method(self, name)

    def __repr__(self) -> str:
        return self._options.name or self._blueprint.cls.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorReference, (self._origin, repr(self))


class Method:
    """This is a method of a declared actor. Bind it into a graph, or hand it to `dag.call`."""

    def __init__(self, actor: Actor, name: str) -> None:
        cls = actor._blueprint.cls
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, _ClassOnly):
            member = member.hidden
        if not inspect.isroutine(member) or isinstance(member, functools.cached_property):
            others = "" if name.startswith("_") else candidates(name, _public_methods(cls))
            raise NoSuchMethodError(f"{cls.__name__} has no method {name!r}{others}")
        self.actor = actor
        self.name = name
        self.function: Callable[..., Any] = getattr(member, "__func__", member)
        self.kind = kind_of(self.function)
        if actor._options.ranks > 1 and self.kind is not Kind.DEF:
            raise GraphError(
                f"{actor} has ranks, which run each call in step, so {name} must be a plain `def`, "
                f"not {self.kind.value}"
            )
        takes_self = not isinstance(member, staticmethod)
        self.signature = inspect.signature(functools.partial(self.function, None) if takes_self else self.function)

    @property
    def batching(self) -> Batching | None:
        return batching_of(self.function)

    def annotation(self, annotation: Any) -> Any:
        """Gives the type of one call's value, where the signature has `annotation`."""
        resolved = resolve_annotation(self.function, annotation)
        return element_annotation(resolved) if self.batching else resolved

    def bind(self, /, *args: Any, **kwargs: Any) -> CallNode:
        """Adds a call to the graph whose `with` block is open, and gives the node that stands for its result.

        Every call that is bound runs, whether or not anything reads its result. Within one request, an actor starts its
        calls in the order in which they were bound.

        A generator's node is a stream. A method that is bound to a stream is called for each item, and its node is a
        stream too. If that method is itself a generator, its items are flattened into one stream.

        One call can take two streams if both come from the same generator, through methods that return one result for
        each item. It is then called with each pair.

        A parameter's default may be a pydantic `Field`, as in `k: int = Field(3, le=5)`. The method then gets 3, and a
        `default_factory` runs for each request. Only the HTTP server checks the field's limits.

        Args:
            *args: Each is a node, a constant or an `aiodag.State`. Nodes may also stand inside lists, tuples and dicts.
            **kwargs: These are like `args`.

        Raises:
            GraphError: No block is open, the arguments do not fit the method, or a node comes from another block.
        """
        return bind_call(self, args, kwargs)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        written = f"{self.actor._blueprint.cls.__name__.lower()}.{self.name}"
        raise NotCallableError(
            f"{self} runs in its actor, so it cannot be called here. In a graph, write {written}.bind(...). "
            f"On an open graph, write await dag.call({written}, ...)"
        )

    def __repr__(self) -> str:
        return f"{self.actor}.{self.name}"


def _users_classes(cls: type) -> list[type]:
    """Gives it and its bases, but not those of other packages, such as torch.nn.Module."""
    return [each for each in cls.__mro__ if each.__module__.partition(".")[0] == cls.__module__.partition(".")[0]]


def _public_methods(cls: type) -> dict[str, Any]:
    members = {name: each for base in reversed(_users_classes(cls)) for name, each in vars(base).items()}
    functions = {name: getattr(each, "__func__", each) for name, each in members.items() if not name.startswith("_")}
    return {name: each for name, each in functions.items() if inspect.isfunction(each)}


def _bind_without_an_actor(cls: str, method: str, /, *_: object, **__: object) -> NoReturn:
    raise NoSuchMethodError(
        f"{cls} is a class, and only an actor's methods can be bound. "
        f"Write {cls.lower()} = {cls}.bind(), and then {cls.lower()}.{method}.bind(...)"
    )


class ActorClass:
    """This is a class with its actor options."""

    def __init__(self, cls: type, options: ActorOptions) -> None:
        self._cls = cls
        self._options = options

    def options(self, **changes: Any) -> ActorClass:
        """Gives the class with other actor options, as in `Model.options(replicas=2).bind()`.

        Args:
            **changes: These options replace those of the decorator.
        """
        return ActorClass(self._cls, self._options.updated(changes))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _bind_without_an_actor(self._cls.__name__, name)

    def bind(self, /, *args: Any, **kwargs: Any) -> Actor:
        """Declares an actor, and starts nothing. The result has the class's methods, which you bind into graphs.

        A graph among the arguments lets the actor's async methods `execute` it, `stream` it and open sequences on it.

        - Those requests go straight to that graph's actors. They are cancelled with the call that made them, and when
          the actor dies.
        - Their number has no limit. They get the `retries` and the `call_timeout` of the outer graph.
        - That graph's actors start before this one, and stop after it. They appear in `Dag.stats()`, and can be scaled
          by name. Their nodes have names such as `Generator/step/Model.next_token`.
        - An actor with `ranks` cannot be given a graph. No actor can be given a graph that contains that actor.

        A declared actor among the arguments is only a name for `aiodag.barrier`. Its methods cannot be called.

        Args:
            *args: The constructor gets these at every start.
            **kwargs: The constructor gets these too.

        Raises:
            GraphError: The arguments do not fit the constructor, or one is a node of the graph that is being built.
        """
        name = self._cls.__name__
        check_signature(name, inspect.signature(self._cls.__init__), (None, *args), kwargs)  # type: ignore[misc]
        for found in placeholders((args, kwargs)):
            if isinstance(found, State) or next(nodes_in(found))._block is open_block.get():
                raise GraphError(
                    f"{name}'s constructor runs before any request, so it cannot take a node of the graph that is "
                    "being built. To give it a graph to call, end that graph's `with` block first"
                )
        if self._options.ranks > 1 and kind_of(getattr(self._cls, "check_health", len)).is_async:
            raise GraphError(f"{name} has ranks, which run each call in step, so check_health must be a plain `def`")
        caller = sys._getframe(1)
        # The count is kept in the module, so that it starts anew when the module is imported anew.
        counts = caller.f_globals.setdefault("__aiodag_declarations__", Counter())
        counts[caller.f_lineno] += 1
        origin = (caller.f_globals.get("__name__", ""), caller.f_lineno, counts[caller.f_lineno])
        return Actor(Blueprint(self._cls, args, kwargs), self._options, origin)


class _ClassOnly:
    """Gives a class `bind` or `options`, while its objects keep their own attribute of that name."""

    def __init__(self, name: str, options: ActorOptions, hidden: Any) -> None:
        self.name = name
        self.options = options
        self.hidden: Any = hidden.hidden if isinstance(hidden, _ClassOnly) else hidden

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return getattr(ActorClass(owner, self.options), self.name)
        if self.hidden is None:
            raise AttributeError(self.name)
        return self.hidden.__get__(instance, owner) if hasattr(self.hidden, "__get__") else self.hidden


@overload
def actor(cls: type, /, **options: Any) -> Any: ...
@overload
def actor(**options: Any) -> Callable[[type], Any]: ...
def actor(cls: type | None = None, /, **options: Any) -> Any:
    """Lets a class be declared as an actor. Use it bare, or with options, as in `@aiodag.actor(num_gpus=1)`.

    The class gains `bind` and `options`. Calling the class still makes an ordinary object. Classes from scripts and
    notebooks work.

    An actor starts with the first open graph that uses it, and stops with the last. Graphs that share an actor need the
    same launcher and the same event loop.

    - A method may be a `def`, an `async def`, or a generator of either kind.
    - The constructor and the `def` methods share one thread. A running `def` is never interrupted, and it pauses the
      actor's other work. Calls of `async def` methods overlap.
    - A constructor or a `def` may call `asyncio.run`, as libraries with blocking wrappers do. It may also start tasks
      on the actor's own loop, which it sees as running. A library that refuses to work beside a running loop needs a
      thread. So does one that calls `asyncio.gather` before its own loop runs.
    - An actor that is an async context manager is entered before its first request. It is exited on an orderly stop,
      and has 30 s for that. An actor that is still inside a `def` a second after it was told to stop is killed.
    - If the class has a method `check_health`, aiodag calls it before a replica takes requests, and then at intervals.
      A replica whose check raises is restarted.
    - A graph or a flow among the constructor's arguments arrives compiled and open. It may also stand in a list, a
      tuple or a dict.

    Args:
        cls: This is the class, when the decorator is used bare.
        **options: These are the actor options that `ActorOptions` lists.
    """
    checked = ActorOptions().updated(options)

    def decorate(cls: type) -> type:
        if not inspect.isclass(cls):
            raise GraphError(f"@aiodag.actor goes on a class, not on {cls!r}")
        for name, function in _public_methods(cls).items():
            vars(function).setdefault("bind", functools.partial(_bind_without_an_actor, cls.__name__, name))
        for name in ("bind", "options"):
            setattr(cls, name, _ClassOnly(name, checked, inspect.getattr_static(cls, name, None)))
        return cls

    return decorate if cls is None else decorate(cls)
