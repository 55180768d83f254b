"""The manual's examples run, its links lead somewhere, and its reference is complete and current."""

import contextlib
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import aiodag
import aiodag.client
import aiodag_server
from aiodag import native
from aiodag_server import models
from tests.project.terminal import Terminal, matches
from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
ON_RAY = [DOCS / "migrating.md"]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
SHARED_IMPORTS = {
    "tutorial.md": ["transformers.modeling_utils"],
    "models.md": ["transformers.modeling_utils"],
    "tensors.md": ["torch"],
}


@aiodag.flow
async def nothing(): ...


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(text):
    return [(kind, body) for excuse, kind, body in BLOCK.findall(text) if kind in ("python", "console") and not excuse]


def free_port():
    """It is below the kernel's own range, so that no other test is given it while a page's models load."""
    for port in range(20_000 + os.getpid() % 10_000, 32_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)
    raise OSError("no port is free")


def follow(page, folder, **variables):
    """Does what the page says, from top to bottom, on a port that is free."""
    port = free_port()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "AIODAG_PORT": port,
        "AIODAG_URL": f"http://127.0.0.1:{port}",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    with contextlib.closing(Terminal(folder, environment | variables)) as terminal:
        for kind, body in examples(page.read_text().replace(":8000", f":{port}")):
            if kind == "python":
                (folder / re.match(r"# (\w+\.py)\n", body)[1]).write_text(body)
                continue
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.MULTILINE):
                terminal.run(command, shown)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if examples(each.read_text()) and each not in ON_RAY], ids=name_of
)
def test_a_page_does_what_it_shows(page, tmp_path, preload):
    if page.name == "installing.md" and native.uncompiled:
        pytest.skip("it shows the compiled form")
    preload(*SHARED_IMPORTS.get(page.name, ()))
    follow(page, tmp_path)


@pytest.mark.parametrize("page", [*ON_RAY, ROOT / "README.md"], ids=name_of)
def test_a_page_does_what_it_shows_on_ray(page, tmp_path, ray_cluster):
    follow(page, tmp_path, **ray_cluster)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_program_on_a_page_is_saved_and_then_used(page):
    blocks = examples(page.read_text())
    for at, body in ((at, body) for at, (kind, body) in enumerate(blocks) if kind == "python"):
        assert (named := re.match(r"# (\w+)\.py\n", body)), f"it needs a file name, or a reason not to run:\n{body}"
        assert any(re.search(rf"\b{named[1]}(\.py| import)", later) for _, later in blocks[at + 1 :]), named[1]


def test_output_is_compared_exactly_but_for_times_and_dots():
    assert matches("Ready after 0.3 s\n[1, ...]\n", "Ready after 12.0 s\n[1, 2,\n3]")
    assert not any(matches("a.c 0.3", other) for other in ("abc 0.3", "a.c 0.4", "a.c 0.3\nmore"))


def test_a_notice_that_only_a_slow_machine_prints_is_passed_over():
    assert matches(
        "3", "Text waits for Ray: its process is being set up\nrequest 1, 10.2 s old, waits at Text.words\n3\n"
    )
    assert not matches("3", "the actor Text died; it will be restarted\n3\n")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """They are made as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and anchors(to).count(at) != 1)]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {to for to, _ in links(ROOT / "README.md")} == set()


def tracked_text(*paths):
    files = [each for path in paths for each in ([path] if path.is_file() else path.rglob("*"))]
    kept = [each for each in files if each.suffix in ("", ".py", ".yaml") and each.is_file()]
    return "\n".join(each.read_text() for each in kept)


def test_the_code_names_only_pages_that_exist():
    code = tracked_text(
        ROOT / "Makefile", *(ROOT / each for each in ("aiodag", "server", "tests", "docker", "examples"))
    )
    named = set(re.findall(r"docs/[\w/-]+\.md", code))
    assert named and [each for each in named if not (ROOT / each).exists()] == []


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "generate.py"))


def test_the_reference_is_current(generator):
    stale = [path.name for path, text in generator["pages"]().items() if path.read_text() != text]
    assert stale == [], "run `make reference`"


def test_the_reference_has_every_public_name(generator):
    sections = [entries for _, page in generator["PYTHON"].values() for entries in page.values()]
    words = {word for entries in sections for heading in entries for word in heading.split(".")}
    headings = {heading.removeprefix("aiodag.") for entries in sections for heading in entries}
    assert {name for each in (aiodag.client, aiodag_server, models) for name in each.__all__} <= words
    assert set(aiodag.__all__) <= headings
    for kind in (aiodag.Dag, aiodag.Stream, aiodag.client.Client, aiodag.client.SyncClient):
        assert {f"{kind.__name__}.{name}" for name in dir(kind) if not name.startswith("_")} <= headings
    assert {f"Dag.{name}" for name in vars(aiodag.compile(nothing)) if not name.startswith("_")} <= headings


def test_the_reference_has_every_variable():
    used = set(re.findall(r"AIODAG_[A-Z_]+", tracked_text(ROOT / "aiodag", ROOT / "server", ROOT / "hatch_build.py")))
    listed = "".join((DOCS / "reference" / each).read_text() for each in ("commands.md", "environment.md"))
    assert used and [each for each in used if f"`{each}`" not in listed] == []


def test_the_reference_has_every_metric():
    with TestClient(aiodag_server.create_app({"nothing": nothing})) as client:
        served = re.findall(r"^# TYPE (aiodag_\w+)", client.get("/metrics").text, re.MULTILINE)
    assert served and [each for each in served if f"`{each}`" not in (DOCS / "reference/metrics.md").read_text()] == []
