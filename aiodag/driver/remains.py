"""What is left of a request on its route once it has been halted there."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from aiodag.channels import frames
from aiodag.channels.link import Link

if TYPE_CHECKING:
    from aiodag.driver.installations import Route


class Remains:
    """Takes the request's place in its installation until every actor has let go of it, and then calls `on_gone`."""

    def __init__(
        self, route: Route, number: int, request_id: int | str, since: float, on_gone: Callable[[], None]
    ) -> None:
        self.route = route
        self.id = request_id
        self.since = since
        self._number = number
        self._on_gone = on_gone
        self._holders = {link for link in route.links if not link.closed}

    def cancel_everywhere(self) -> None:
        installation = self.route.installation
        del installation.requests[self._number]
        installation.remains[self._number] = self
        for link in self._holders:
            link.send(frames.CANCEL, installation.number, self._number)
            link.flush()
        installation.tensors.sequencer.forget(self._number)
        installation.meetings.forget(self._number)
        self.on_deaths()

    def on_deaths(self) -> None:
        self._holders -= {member.link for member in self.route.members if member.death is not None}
        if not self._holders:
            self.forget()

    def on_let_go(self, link: Link) -> None:
        self._holders.discard(link)
        if not self._holders:
            self.forget()

    def forget(self) -> None:
        if self.route.installation.remains.pop(self._number, None):
            self.route.leave(self._number)
            self._on_gone()
