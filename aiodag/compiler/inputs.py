"""Finds the inputs of a graph or a flow, and matches a request's arguments to them."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

from aiodag.errors import GraphError
from aiodag.graph.fields import EMPTY, Factory, constrained, default_of
from aiodag.graph.flows import Flow
from aiodag.graph.functions import async_iterator_in, item_annotation, resolve_annotation
from aiodag.graph.live import is_live
from aiodag.graph.nodes import Argument, BoundCall, Node, Whole, nodes_in
from aiodag.mistakes import guess


@dataclass(frozen=True)
class Input:
    """An input has a `position`, a `keyword` or, in a flow, both."""

    position: int | None
    keyword: str | None
    annotation: Any = Any
    default: Any = EMPTY
    further_annotations: tuple[Any, ...] = ()
    """Other parameters may take this input as the same type, but with limits of their own."""
    is_live: bool = False
    """The caller passes an iterable. The annotations are then those of one item."""

    @property
    def required(self) -> bool:
        return self.default is EMPTY

    @property
    def has_fixed_default(self) -> bool:
        """Says whether it has a default that is not made anew for each request."""
        return not (self.required or type(self.default) is Factory)

    @property
    def name(self) -> str:
        return f"inp[{self.position}]" if self.keyword is None else self.keyword


class Inputs:
    """This lists the inputs, with the positional ones first. `bare` says that the graph uses `inp` itself."""

    def __init__(self, inputs: Iterable[Input], *, bare: bool = False) -> None:
        self._inputs = tuple(inputs)
        self._positions = sum(each.position is not None for each in self._inputs)
        self.bare = bare

    def __iter__(self) -> Iterator[Input]:
        return iter(self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def __str__(self) -> str:
        return ", ".join(each.name if each.required else f"{each.name}={each.default!r}" for each in self)

    def index(self, argument: Argument) -> int:
        if isinstance(argument.key, str):
            return [each.keyword for each in self].index(argument.key)
        return argument.key or 0

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """Gives one value for each input, or raises a TypeError as any function would."""
        if len(args) > self._positions:
            keywords = ", ".join(f"{each.keyword}=..." for each in self if each.position is None)
            advice = f". Pass these by keyword: {keywords}" if keywords else ""
            raise TypeError(f"got {len(args)} positional arguments, but the inputs are ({self}){advice}")
        if not kwargs and len(args) == len(self._inputs):
            return args
        values = list(args)
        unused = len(kwargs)
        for each in self._inputs[len(args) :]:
            if each.keyword is not None and each.keyword in kwargs:
                values.append(kwargs[each.keyword])
                unused -= 1
            elif each.default is not EMPTY:
                values.append(each.default.make() if type(each.default) is Factory else each.default)
        if unused or len(values) < len(self._inputs):
            raise TypeError(f"{self._mismatch(len(args), kwargs)}; the inputs are ({self})")
        return values

    def _mismatch(self, given: int, kwargs: Mapping[str, Any]) -> str:
        rest = self._inputs[given:]
        for keyword in kwargs:
            if all(each.keyword != keyword for each in rest):
                repeated = any(each.keyword == keyword for each in self)
                close = "" if repeated else guess(keyword, [each.keyword for each in rest if each.keyword])
                return f"{'repeated' if repeated else 'unknown'} argument {keyword!r}{close}"
        missing = next(each for each in rest if each.required and each.keyword not in kwargs)
        return f"missing argument {missing.name!r}"


def flow_inputs(flow: Flow) -> Inputs:
    parameters = [each for each in flow.signature.parameters.values() if each.name not in flow.graphs]
    inputs = []
    for position, each in enumerate(parameters):
        annotation = resolve_annotation(flow.function, each.annotation)
        iterator = async_iterator_in(annotation)
        inputs.append(
            Input(
                position=None if each.kind is each.KEYWORD_ONLY else position,
                keyword=None if each.kind is each.POSITIONAL_ONLY else each.name,
                annotation=item_annotation(iterator) if iterator else constrained(annotation, each),
                default=default_of(each),
                is_live=iterator is not None,
            )
        )
    return Inputs(inputs)


def graph_inputs(calls: Sequence[BoundCall], output: Any) -> Inputs:
    """Infers the inputs from the parameters that they are bound to."""
    annotations: dict[int | str | None, list[Any]] = defaultdict(list)
    defaults: dict[int | str | None, list[Any]] = defaultdict(list)
    live = {call: call.args[0]._source.key for call in calls if is_live(call)}
    for key, annotation, default in _uses(calls):
        annotations[key].append(annotation)
        defaults[key].append(default)
    nodes = list(nodes_in(output))
    for source in [*(node._source for node in nodes), *(source for source, _ in nodes[0]._block.hints)]:
        if isinstance(source, Argument):
            annotations.setdefault(source.key, [])
    _check_live_only(live.values(), annotations.keys())
    for call, key in live.items():
        annotations[key] = list(_item_annotations(call, calls))

    bare = None in annotations
    if bare:
        annotations[0] += annotations.pop(None)
    positions = 1 + max((key for key in annotations if isinstance(key, int)), default=-1)
    if bare and positions > 1:
        raise GraphError(f"`inp` is the one positional argument, but inp[{positions - 1}] is used: write inp[0]")

    def make_input(key: int | str) -> Input:
        known = [each for each in annotations.get(key, ()) if each is not Any]
        first = next(iter(known), Any)
        further = [each for each in known if each is not first and _unconstrained(each) == _unconstrained(first)]
        further = [each for each in further if get_origin(each) is Annotated]
        position, keyword, default = (key, None, EMPTY) if isinstance(key, int) else (None, key, _agreed(defaults[key]))
        return Input(position, keyword, first, default, (*further,), key in map(_or_first, live.values()))

    keywords = [key for key in annotations if isinstance(key, str)]
    return Inputs([*map(make_input, range(positions)), *map(make_input, keywords)], bare=bare)


def _unconstrained(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _or_first(key: int | str | None) -> int | str:
    return 0 if key is None else key


def _check_live_only(live: Iterable[int | str | None], plain: Iterable[int | str | None]) -> None:
    used = set(map(_or_first, plain))
    for key in map(_or_first, live):
        if key in used:
            name = f"inp.{key}" if isinstance(key, str) else f"inp[{key}]"
            raise GraphError(f"{name} is streamed, so it has no single value: write aiodag.streamed({name}) everywhere")
        used.add(key)


def _bindings(calls: Sequence[BoundCall]) -> Iterator[tuple[BoundCall, inspect.Parameter, Any]]:
    """Yields each value that is bound to a method, with its parameter."""
    for call in (each for each in calls if not is_live(each)):
        signature = call.method.signature
        for name, bound in signature.bind(*call.args, **call.kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                values = list(bound.values())
            else:
                values = list(bound) if parameter.kind is parameter.VAR_POSITIONAL else [bound]
            yield from ((call, parameter, value) for value in values)


def _uses(calls: Sequence[BoundCall]) -> Iterator[tuple[int | str | None, Any, Any]]:
    """Yields each use of an argument, with the annotation and default that its parameter lends it."""
    for call, parameter, value in _bindings(calls):
        for node in nodes_in(value):
            if not isinstance(node._source, Argument):
                continue
            if isinstance(value, Node) and not node._path:
                annotation = call.method.annotation(parameter.annotation)
                yield node._source.key, constrained(annotation, parameter), default_of(parameter)
            else:
                yield node._source.key, Any, EMPTY


def _item_annotations(live: BoundCall, calls: Sequence[BoundCall]) -> Iterator[Any]:
    for call, parameter, value in _bindings(calls):
        node = value.node if isinstance(value, Whole) else value
        if isinstance(node, Node) and node._source is live and not node._path:
            annotation = call.method.annotation(parameter.annotation)
            yield constrained(annotation, parameter) if node is value else item_annotation(_unconstrained(annotation))


def _agreed(defaults: list[Any]) -> Any:
    first = defaults[0] if defaults else EMPTY
    # `is True`, because comparing arrays gives an array.
    same = all(each is first or (type(each) is type(first) and (each == first) is True) for each in defaults)
    return first if same else EMPTY
