"""Says who goes first, in the client's queues and in every worker's."""

from __future__ import annotations

import bisect
from collections import OrderedDict
from contextvars import ContextVar
from typing import Final, Generic, TypeVar

priority: ContextVar[int] = ContextVar("aiodag_priority", default=0)
"""This context variable is a request's priority. A lower number goes first, and the default is 0.

`execute` and `stream` read it when they are called. The request's methods find the same value here, and the requests
that a flow or an actor makes for it inherit that.

It orders the queue at the graph's entrance, the queue of every actor, and the calls that go into a batch. A full queue
refuses its least urgent request, which may be one that was already waiting. Among equals it refuses the newest. If the
request to be refused belongs to a sequence, that sequence's newest request is refused instead. So the sequence can go
on.

- Nothing that runs is interrupted. If `max_inflight` requests have all started, an urgent one waits for the first of
  them to end.
- An `async def` that has started gives way only between the items of a stream. Its other awaits resume in asyncio's own
  order.
- `ordered=True` ignores priorities, and the requests of one sequence keep their order.
"""

MOST_PRIORITY: Final = 2**63 - 1
_PLAIN: Final = (0, 0)

Item = TypeVar("Item")


def inner_group(owners_group: int, owner: int, has_others_out: bool) -> int:
    """Gives the group of a request that is made for another. One that is out alone has none, and so takes no turns."""
    return owners_group or (owner if has_others_out else 0)


class FairQueue(Generic[Item]):
    """Items leave by priority, and then in the order in which they came. Those of one *group* take turns with the rest.

    A group has only its oldest item in the line. When that leaves, the group's next joins the end of the line.
    """

    def __init__(self) -> None:
        self.size = 0
        self._lines: dict[int, OrderedDict[Item, int]] = {0: OrderedDict()}
        """Each priority has its items here, each with the group that it leads, or 0."""
        self._priorities: list[int] = []
        """These have a line that is not empty. They are sorted."""
        self._followers: dict[tuple[int, int], OrderedDict[Item, None]] = {}
        """These wait behind their group's oldest item. The key is the priority and the group."""
        self._keys: dict[Item, tuple[int, int]] = {}
        """It holds the priority and the group of each item that has either."""

    def add(self, item: Item, priority: int = 0, group: int = 0, first: bool = False) -> None:
        """With `first`, it goes ahead of the others of its priority."""
        self.size += 1
        if first:
            group = 0
        if priority or group:
            self._keys[item] = (priority, group)
        if group:
            if (followers := self._followers.get((priority, group))) is not None:
                followers[item] = None
                return
            self._followers[priority, group] = OrderedDict()
        if (line := self._lines.get(priority)) is None:
            line = self._lines[priority] = OrderedDict()
        if not line:
            bisect.insort(self._priorities, priority)
        line[item] = group
        if first:
            line.move_to_end(item, last=False)

    def discard(self, item: Item) -> None:
        priority, group = self._keys.pop(item, _PLAIN) if self._keys else _PLAIN
        line = self._lines[priority]
        if line.pop(item, None) is None:
            if group:
                del self._followers[priority, group][item]
                self.size -= 1
            return
        self.size -= 1
        if group:
            if followers := self._followers[priority, group]:
                line[followers.popitem(last=False)[0]] = group
            else:
                del self._followers[priority, group]
        if not line:
            del self._priorities[bisect.bisect_left(self._priorities, priority)]
            if priority:
                del self._lines[priority]

    def first(self) -> Item:
        return next(iter(self._lines[self._priorities[0]]))

    def pop(self) -> Item:
        item = self.first()
        self.discard(item)
        return item

    @property
    def best(self) -> int:
        """Gives the priority of the most urgent item. There must be one."""
        return self._priorities[0]

    @property
    def worst(self) -> int:
        return self._priorities[-1]

    def last(self) -> Item:
        """Gives the newest item in the least urgent line."""
        return next(reversed(self._lines[self._priorities[-1]]))

    def head(self, count: int) -> list[Item]:
        """Gives this many of the items that are next, or all if there are fewer. A group's followers come last."""
        found: list[Item] = []
        for priority in self._priorities:
            for item in self._lines[priority]:
                if len(found) == count:
                    return found
                found.append(item)
        for followers in self._followers.values():
            for item in followers:
                if len(found) == count:
                    return found
                found.append(item)
        return found

    def items(self) -> list[Item]:
        return self.head(self.size)
