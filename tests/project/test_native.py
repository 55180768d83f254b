"""The compiled form is used wherever it can be, and never in the place of newer source."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

import aiodag_server
from aiodag import native
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not shutil.which("cc") or os.environ.get("AIODAG_COMPILED") == "0", reason="the compiled form is not expected"
)

PROGRAM = """
from aiodag import native
from aiodag.transport import polling
from aiodag_server.http import context

print(getattr(polling, "EDITED", False), getattr(context, "EDITED", False), native.describe())
"""


def test_these_tests_run_on_the_compiled_form():
    assert aiodag_server.create_app and native.describe() == "compiled, over shared-memory rings"
    for module in ("aiodag.worker.engine.ops", "aiodag.transport._ring", "aiodag_server.http.context"):
        assert sys.modules[module].__file__.endswith(native.SUFFIX)


@pytest.mark.parametrize(
    ("edited", "shown"),
    [
        (None, "False False compiled, over shared-memory rings"),
        ("aiodag/transport/polling.py", "True False uncompiled, over sockets, because its source has changed"),
        ("aiodag/compiler/program.py", "False False uncompiled, over sockets, because its source has changed"),
        ("aiodag/transport/_ring.c", "False False uncompiled, over sockets, because its source has changed"),
        ("aiodag_server/http/context.py", "False True compiled but for its server, over shared-memory rings"),
    ],
)
def test_an_edit_is_never_hidden_by_the_build(tmp_path, edited, shown):
    for package in ("aiodag", "server/aiodag_server"):
        shutil.copytree(ROOT / package, tmp_path / package.rpartition("/")[2])
    if edited:
        before = (path := tmp_path / edited).stat()
        path.write_text(path.read_text() + "EDITED = True\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As some tools that copy or unpack do.
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(shown)
    assert ("runs uncompiled" in done.stderr) == bool(edited)


def test_no_compiled_coroutine_waits_while_it_handles_an_exception():
    """Leaving a timeout or a lock never waits."""
    found = []
    for package, files in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["aiodag"]["compile"].items():
        for path in (ROOT / package / each for each in files if each.endswith(".py")):
            for node in ast.walk(ast.parse(path.read_text())):
                handlers = [*node.handlers, *node.finalbody] if isinstance(node, ast.Try) else []
                waits = [each for handler in handlers for each in ast.walk(handler) if isinstance(each, ast.Await)]
                waits += [each.context_expr for each in node.items] if isinstance(node, ast.AsyncWith) else []
                found += [ast.unparse(each).partition("(")[0] for each in waits]
    assert set(found) == {"asyncio.timeout", "asyncio.timeout_at"}
