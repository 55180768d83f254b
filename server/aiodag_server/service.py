"""The graphs that one app serves: opening and closing them, and answering requests to them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope

import aiodag
from aiodag_server import schemas
from aiodag_server.arguments import Arguments
from aiodag_server.exchange import Exchange
from aiodag_server.problems import Problem, problem_for
from aiodag_server.replies import problem_reply, reply_to
from aiodag_server.settings import Settings


@dataclass(frozen=True)
class ServedGraph:
    name: str
    dag: aiodag.Dag
    arguments: Arguments
    settings: Settings

    async def answer(self, scope: Scope, receive: Receive, body: bytes | None = None) -> Response:
        try:
            exchange = Exchange(scope, receive)
            exchange.set_deadline(self.settings.timeout)
            body = await exchange.read_body(self.settings.max_body_bytes, body)
            args, kwargs = self.arguments.parse(exchange, body)
            dag = self.open_dag()
            return await reply_to(exchange, (dag.stream if dag.plan.streams else dag.execute)(*args, **kwargs))
        except Exception as error:
            return problem_reply(problem_for(error, scope["path"]))

    def open_dag(self) -> aiodag.Dag:
        if not self.dag.is_open:
            raise Problem(503, f"{self.name} is not running: the server is starting or stopping")
        return self.dag

    @property
    def keywords(self) -> set[str]:
        return {each.keyword for each in self.dag.plan.inputs if each.keyword is not None}

    def result_schema(self) -> dict[str, Any]:
        return schemas.json_schema(self.dag.plan.result_annotation, "serialization")

    def describe(self) -> dict[str, Any]:
        plan = self.dag.plan
        return {
            "name": self.name,
            "streams": plan.streams,
            "bare": plan.inputs.bare,
            "input_schema": self.arguments.body_schema(),
            "output_schema": self.result_schema(),
            "plan": str(plan),
            "mermaid": plan.mermaid(),
            "stats": dataclasses.asdict(self.dag.stats()),
        }


class Service:
    def __init__(self, graphs: Any, settings: Settings, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` gives graphs further names, as OpenAI models."""
        self.aliases = aliases or {}
        if not isinstance(graphs, Mapping):
            graphs = {aiodag.plan(graphs).name: graphs}
        if not graphs:
            raise aiodag.GraphError("there is nothing to serve: the dict of graphs is empty")
        self.settings = settings
        self.graphs = {name: _served(name, each, settings) for name, each in graphs.items()}

    def find(self, name: str) -> ServedGraph:
        if name not in self.graphs:
            raise Problem(404, f"there is no graph named {name!r}; these are served: {', '.join(self.graphs)}")
        return self.graphs[name]

    def check_ready(self) -> None:
        if unready := [name for name, served in self.graphs.items() if not served.dag.stats().ready]:
            raise Problem(503, f"not ready: {', '.join(unready)}")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the graphs that are not open yet, and close those afterwards."""
        own = {served.dag for served in self.graphs.values() if not served.dag.is_open}
        opening = [asyncio.ensure_future(dag) for dag in own]
        grace = 0.0
        try:
            await asyncio.gather(*opening)
            yield
            grace = self.settings.drain_timeout
        finally:
            for task in opening:
                task.cancel()
            await asyncio.gather(*opening, return_exceptions=True)
            await asyncio.gather(*(dag.close(grace) for dag in own), return_exceptions=True)


def _served(name: Any, thing: Any, settings: Settings) -> ServedGraph:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise aiodag.GraphError(f"a served name is part of a URL, so it is letters, digits, _ . and -; not {name!r}")
    dag = thing if isinstance(thing, aiodag.Dag) else aiodag.compile(thing, max_inflight=settings.max_inflight)
    if not dag.is_open:
        options = dag.options
        dag.options = dataclasses.replace(
            options,
            launcher=settings.launcher if options.launcher == "auto" else options.launcher,
            max_queued=settings.max_queued if options.max_queued is None else options.max_queued,
        )
    return ServedGraph(name, dag, Arguments(dag.plan), settings)
