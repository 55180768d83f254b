"""One version of a Dag needs this much of its controller."""

from __future__ import annotations

import abc
from typing import Any

from aiodag.compiler.plan import GraphPlan
from aiodag.driver.controllers.stats import Stats
from aiodag.driver.requests.endpoint import Endpoint


class Controller(abc.ABC):
    """A *prefix* names a graph within the version's plan, as in `stats()`. An actor goes by its name."""

    endpoint: Endpoint

    @abc.abstractmethod
    async def start(self) -> None:
        """Waits until the actors run."""

    @abc.abstractmethod
    async def deploy(self, prefix: str, plan: GraphPlan) -> Any:
        """Gives a deployment that is not open yet."""

    @abc.abstractmethod
    async def manage(self, method: str, *arguments: Any) -> Any:
        """Does the work of the Dag's `call`, `scale`, `record` or `metrics`, or reads the actors' part of `stats`."""

    @abc.abstractmethod
    def actors_stats(self, prefix: str) -> Stats: ...

    async def drain(self) -> None:  # noqa: B027
        """Waits for the work that is not in the version's own request tables."""

    @abc.abstractmethod
    async def release(self) -> None: ...
