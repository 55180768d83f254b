"""An invoker finds the methods of the actor's object. Ranks and attached actors have invokers of their own."""

from collections.abc import Callable
from typing import Any


class Invoker:
    def __init__(self, instance: object) -> None:
        self.instance = instance

    def method(self, name: str) -> Callable[..., Any]:
        return getattr(self.instance, name)  # type: ignore[no-any-return]

    def make_state(self, factory: Callable[[], Any]) -> Any:
        return factory()

    def close(self) -> None:
        """An actor of one process has nothing to free."""
