"""`aiodag serve` from an installed copy, away from the checkout."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv

import pytest

from tests.service.serving import serve_command
from tests.support import ROOT

APP = """
import aiodag

@aiodag.actor
class Where:
    def module(self) -> str:
        return aiodag.__file__

with aiodag.InputNode():
    graph = Where.bind().module.bind()
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "_native", "build"))


def built_wheel(folder):
    """One module of each package and the ring are compiled. `make setup` has shown that the others can be."""
    copy_of_the_checkout(folder)
    others = r'^    "(?!clock\.py|http/context\.py)[\w/]+\.py",\n'
    (folder / "pyproject.toml").write_text(re.sub(others, "", (ROOT / "pyproject.toml").read_text(), flags=re.M))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    copy_of_the_checkout(folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(("source", "has_compiler"), [(built_wheel, True), (git_url, False)])
def test_an_installed_copy_serves_and_is_compiled_if_it_can_be(tmp_path, source, has_compiler, monkeypatch):
    if has_compiler and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    monkeypatch.setenv(*(("AIODAG_OPT_LEVEL", "0") if has_compiler else ("CC", "no-such-compiler")))
    monkeypatch.delenv("AIODAG_COMPILED", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    # The dependencies are borrowed. Their folder's own .pth files, one of which leads to the checkout, are not read.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin/python", *install, source(tmp_path / "source"))
    form = "compiled, over shared-memory rings" if has_compiler else "uncompiled, over sockets, because it has no build"
    assert run(environment / "bin/aiodag", "--version", cwd=tmp_path).startswith(f"aiodag 0.1.0, {form}")
    (tmp_path / "app.py").write_text(APP)
    with (
        serve_command("app:graph", log=tmp_path / "log", command=[environment / "bin/aiodag"], cwd=tmp_path) as served,
        urllib.request.urlopen(f"{served[1]}/graphs/graph", b"{}") as response,
    ):
        assert json.load(response).startswith(str(environment))
