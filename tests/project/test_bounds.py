"""The versions that pyproject.toml admits are those that the tests are run with."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDED = [Requirement(each) for each in (*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["hf"])]


def versions(requirements, operator):
    return {
        canonicalize_name(each.name): [Version(part.version) for part in each.specifier if part.operator == operator]
        for each in requirements
    }


def pinned(name):
    lines = (ROOT / name).read_text().splitlines()
    return versions([Requirement(line) for line in lines if not line.startswith("#")], "==")


def test_the_oldest_constraints_are_exactly_the_lower_bounds():
    assert pinned("constraints-oldest.txt") == versions(NEEDED, ">=")


def test_uvicorn_is_admitted_only_up_to_the_release_that_is_tested():
    ((tested,), (limit,)) = pinned("constraints.txt")["uvicorn"], versions(NEEDED, "<")["uvicorn"]
    assert limit == Version(f"{tested.major}.{tested.minor + 1}")
