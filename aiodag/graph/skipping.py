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


def first_not_skipped(*options: Any) -> Any:
    return next((each for each in options if each is not SKIP), SKIP)
