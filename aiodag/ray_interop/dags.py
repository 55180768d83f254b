"""Reads a `ray.dag` graph, and binds the same calls as an aiodag graph. Nothing else knows Ray's node classes."""

from __future__ import annotations

import graphlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from aiodag.errors import GraphError
from aiodag.graph.collectives import ReduceOp, bind_collective
from aiodag.graph.hints import TorchTensorType
from aiodag.graph.nodes import InputNode, MultiOutputNode, is_container, rebuild, take_apart
from aiodag.ray_interop.actors import attach

Unit = tuple[Any, ...]
"""A unit is bound in one step. It is a call, or all the calls of one collective."""


def is_ray_graph(graph: Any) -> bool:
    return isinstance(graph, getattr(sys.modules.get("ray.dag"), "DAGNode", ()))


def convert(output: Any) -> Any:
    import ray.dag

    nodes = _connected(output)
    if sum(isinstance(node, ray.dag.InputNode) for node in nodes) > 1:
        raise GraphError("the Ray graph has more than one InputNode")
    _refuse_mixed_inputs(nodes)
    calls = [node for node in nodes if isinstance(node, ray.dag.ClassMethodNode) and node.is_class_method_call]
    with InputNode() as inp:
        converter = _Converter(inp)
        for unit in _in_bind_order(calls):
            converter.bind(unit)
        if isinstance(output, ray.dag.MultiOutputNode):
            return MultiOutputNode(converter.value(list(output.get_args())))
        return converter.value(output)


def _connected(output: Any) -> list[Any]:
    """Gives every node, even the calls that read the input or a result, and that no output reads."""
    import ray.dag

    found, waiting = {output: None}, [output]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ray.dag.FunctionNode):
            raise GraphError(
                f"{node._body.__name__} is a Ray task (a FunctionNode), and only actors' methods can be bound"
            )
        if isinstance(node, ray.dag.ClassNode):
            name = node._body.__name__
            raise GraphError(f"{name}.bind() (a ClassNode) starts no actor: bind methods of {name}.remote() instead")
        readers = [each for each in node._downstream_nodes if not isinstance(each, ray.dag.MultiOutputNode)]
        for other in (*node._upstream_nodes, *readers):
            if other not in found:
                found[other] = None
                waiting.append(other)
    return list(found)


def _refuse_mixed_inputs(nodes: list[Any]) -> None:
    """Ray would take `inp[0]` or `inp.name` for a part of `inp`, or refuse the graph. Here they are arguments."""
    import ray.dag

    readers = [node for node in nodes if not isinstance(node, ray.dag.InputAttributeNode)]
    kinds = {type(each) for node in readers for each in node._upstream_nodes}
    if {ray.dag.InputNode, ray.dag.InputAttributeNode} <= kinds:
        raise GraphError("the Ray graph uses both `inp` itself and `inp[...]` or `inp.name`: use one or the other")


def _in_bind_order(calls: list[Any]) -> Iterable[Unit]:
    """Ray numbers each actor's calls, but not the graph's. Any order will do that keeps those and the data's."""
    grouped: dict[Any, list[Any]] = defaultdict(list)
    by_actor: dict[Any, list[Any]] = defaultdict(list)
    for call in calls:
        grouped[getattr(call, "collective_op", None) or call].append(call)
        by_actor[call._get_actor_handle()].append(call)
    unit_of = {call: unit for unit in map(tuple, grouped.values()) for call in unit}
    order: graphlib.TopologicalSorter[Unit] = graphlib.TopologicalSorter()
    for call in calls:
        sources = [each.class_method_call or each for each in call._upstream_nodes if _is_result(each)]
        order.add(unit_of[call], *(unit_of[each] for each in sources))
    for own in by_actor.values():
        for earlier, later in itertools.pairwise(sorted(own, key=lambda call: call._get_bind_index())):
            order.add(unit_of[later], unit_of[earlier])
    try:
        return list(order.static_order())
    except graphlib.CycleError:
        raise GraphError(
            "the Ray graph's calls wait for each other: was one actor bound through two handles?"
        ) from None


def _is_result(node: Any) -> bool:
    return isinstance(node, sys.modules["ray.dag"].ClassMethodNode)


class _Converter:
    def __init__(self, inp: InputNode) -> None:
        self._inp = inp
        self._results: dict[Any, Any] = {}

    def bind(self, unit: Unit) -> None:
        if operation := getattr(unit[0], "collective_op", None):
            self._bind_collective(operation, unit)
            return
        (call,) = unit
        method = getattr(attach(call._get_actor_handle()), call.get_method_name())
        if group := call.get_options().get("concurrency_group"):
            raise GraphError(f"{method} is bound with concurrency_group={group!r}, which has no equivalent")
        node = method.bind(*self.value(tuple(call.get_args())), **self.value(call.get_kwargs()))
        if isinstance(count := call.get_options().get("num_returns"), int) and count > 1:
            if method.kind.yields:
                raise GraphError(f"{method} is a generator with num_returns={count}, which has no equivalent")
            node._source.returns = count
        self._results[call] = node

    def _bind_collective(self, operation: Any, calls: Unit) -> None:
        _refuse_communicator(operation.type_hint, calls[0])
        ranks = sorted(calls, key=lambda call: operation.actor_handles.index(call._get_actor_handle()))
        if len(ranks) < len(operation.actor_handles):
            raise GraphError(f"some ranks of {calls[0].get_method_name()} belong to another graph")
        name = calls[0].get_method_name().partition(".")[0]
        op = ReduceOp[operation._op.reduceOp.name] if name != "allgather" else None
        # An allreduce of several lists of tensors is one round for each.
        rounds = [
            bind_collective(name, self.value(list(each)), op)
            for each in zip(*(c.get_args() for c in ranks), strict=True)
        ]
        for call, results in zip(ranks, zip(*rounds, strict=True), strict=True):
            self._results[call] = results if len(results) > 1 else results[0]

    def value(self, value: Any) -> Any:
        import ray.dag

        if is_container(value):
            keys, items = take_apart(value)
            return rebuild(type(value), keys, [self.value(item) for item in items])
        if isinstance(value, ray.ObjectRef):
            raise GraphError("an ObjectRef is bound as an argument, which has no equivalent: bind its value")
        if not is_ray_graph(value):
            _refuse_hidden_nodes(value)
            return value
        if isinstance(value, ray.dag.InputNode):
            return _hinted(self._inp, value)
        if isinstance(value, ray.dag.InputAttributeNode):
            return _hinted(self._inp[value.key], value)
        if not _is_result(value):
            raise GraphError(f"a {type(value).__name__} is used as an argument, which has no equivalent")
        if value.is_class_method_call:
            return _hinted(self._results[value], value)
        return _hinted(self._results[value.class_method_call][value.output_idx], value)


def _refuse_hidden_nodes(constant: Any) -> None:
    """Ray resolves a node inside any object. Here the method would be handed the node itself."""
    from ray.dag.py_obj_scanner import _PyObjScanner

    scanner = _PyObjScanner()
    try:
        if scanner.find_nodes(constant):
            kind = type(constant).__name__
            raise GraphError(f"a node is bound inside a {kind}, but it may stand only in lists, tuples and dicts")
    finally:
        scanner.clear()


def _refuse_communicator(hint: Any, node: Any) -> None:
    if communicator := hint.get_custom_communicator():
        raise GraphError(
            f"{_label(node)} uses a custom communicator, {type(communicator).__name__}, which has no equivalent: "
            "leave it out, and aiodag forms its own NCCL or Gloo group"
        )


def _label(node: Any) -> str:
    return str(node.get_method_name()) if _is_result(node) else "the input"


def _hinted(node: Any, original: Any) -> Any:
    hint = original._original_type_hint or original.type_hint
    if not hasattr(hint, "device"):
        return node
    _refuse_communicator(hint, original)
    if str(hint.device) != "default":
        raise GraphError(
            f'{_label(original)} has with_tensor_transport(device="{hint.device}"), which has no equivalent: '
            "move the tensor in the method that reads it"
        )
    # What Ray calls "auto" on a TorchTensorType is what it was asked for as "shm".
    transport = {None: "auto", "accelerator": "nccl"}.get(getattr(hint, "transport", None), "shm")
    return node.with_type_hint(TorchTensorType(transport=transport))
