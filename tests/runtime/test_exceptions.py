"""An exception keeps its type, message and attributes, whatever its constructor takes."""

import dataclasses
import errno
import json

import pytest

import aiodag
from aiodag.serialization.failures import pack_failure, unpack_failure


class UnknownVoice(aiodag.InvalidInputError):
    def __init__(self, name, *, known):
        super().__init__(f"{name} is not one of {known}")
        self.known = known


class Mixin:
    pass


class Rewording(Mixin, KeyError):
    def __init__(self, code):
        super().__init__(f"code {code:d}")


class Slotted(Exception):
    __slots__ = ("code",)

    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code

    def __str__(self):
        return f"code {self.code}"


class NoWeights(FileNotFoundError):
    def __init__(self, model):
        super().__init__(errno.ENOENT, "no weights", f"/models/{model}")


@dataclasses.dataclass
class Quota(Exception):
    user: str
    limit: int


ERRORS = [
    UnknownVoice("bass", known=["alto"]),
    Rewording(7),
    Slotted(code=7),
    NoWeights("small"),
    Quota(user="ann", limit=3),
    json.JSONDecodeError("expected a value", "{", 1),
]


def facts(error):
    attributes = {name: value for name, value in vars(error).items() if name != "__notes__"}
    return type(error), str(error), error.args, attributes, getattr(error, "errno", None)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_alone_and_in_a_group(error):
    assert facts(unpack_failure(pack_failure(error, "a node"))) == facts(error)
    group = unpack_failure(pack_failure(ExceptionGroup("several", [error]), "a node"))
    assert [facts(each) for each in group.exceptions] == [facts(error)]
