"""A method returns `SKIP` to make the calls that depend on its result unnecessary."""

from typing import Any, Final, Self


class Skip:
    __iter__: Any = None

    def __getitem__(self, key: Any) -> Self:
        """Every part of a skipped value is skipped."""
        return self

    def __reduce__(self) -> str:
        return "SKIP"

    def __repr__(self) -> str:
        return "aiodag.SKIP"


SKIP: Final = Skip()
"""A method returns this to skip the calls that depend on its result. It may also be a part that `node[key]` picks.

- A skipped output is None.
- In a stream, a skipped item keeps its place when two streams pair up. It disappears at the output, and in
  `aiodag.whole`.
- A skipped generator has no items. A method that takes it whole is stopped at its first read, and is skipped too.
- If one rank of a collective is skipped, all are.
- A skipped call goes ahead of its actor's queue, but does wait for a `def` that is running there.
"""


def first_not_skipped(*options: Any) -> Any:
    return next((each for each in options if each is not SKIP), SKIP)
