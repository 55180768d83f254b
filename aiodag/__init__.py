"""Bind methods of actors into a graph, compile it once, and await its results."""

from aiodag import native

native.activate(__file__)

from aiodag import collective
from aiodag.compiler.plan import Plan
from aiodag.driver.api.dag import Dag, compile, plan
from aiodag.driver.api.streams import Stream
from aiodag.errors import (
    ActorDiedError,
    AiodagError,
    ClosedError,
    CollectiveError,
    GraphError,
    InvalidInputError,
    NodeError,
    OverloadedError,
)
from aiodag.graph.actors import actor
from aiodag.graph.autoscale import Autoscale
from aiodag.graph.batching import batch
from aiodag.graph.choices import either
from aiodag.graph.collectives import ReduceOp
from aiodag.graph.flows import flow
from aiodag.graph.hints import TorchTensorType
from aiodag.graph.live import streamed
from aiodag.graph.nodes import InputNode, MultiOutputNode, State, whole
from aiodag.graph.skipping import SKIP
from aiodag.logs import request_id
from aiodag.ray_interop.actors import attach
from aiodag.scheduling import priority
from aiodag.worker.engine.barriers import barrier

__all__ = [
    "SKIP",
    "ActorDiedError",
    "AiodagError",
    "Autoscale",
    "ClosedError",
    "CollectiveError",
    "Dag",
    "GraphError",
    "InputNode",
    "InvalidInputError",
    "MultiOutputNode",
    "NodeError",
    "OverloadedError",
    "Plan",
    "ReduceOp",
    "State",
    "Stream",
    "TorchTensorType",
    "actor",
    "attach",
    "barrier",
    "batch",
    "collective",
    "compile",
    "either",
    "flow",
    "plan",
    "priority",
    "request_id",
    "streamed",
    "whole",
]
