"""A newcomer's mistakes get messages that say what to write, and tracebacks that show where."""

import dataclasses
import subprocess
import sys
from collections.abc import AsyncIterator

import pytest

import aiodag
from tests.kit import Kit
from tests.service.serving import run_command


@aiodag.actor
class Model:
    def __init__(self, weights="<none>"):
        pass

    def run(self, text, temperature=1):
        return {"text": text}

    def pause(self):
        breakpoint()


@dataclasses.dataclass
class Answer:
    text: str


def graph_of(bind):
    with aiodag.InputNode() as inp:
        return bind(inp)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda x: Model.run.bind(x), "Write model = Model.bind(), and then model.run.bind(...)"),
        (lambda x: Model.options(replicas=2).run.bind(x), "Write model = Model.bind(), and then model.run.bind(...)"),
        (lambda x: Model.bind().run(x), "write model.run.bind(...)"),
        (lambda x: Model.bind().run.bind(x).text, "node['text']"),
        (lambda x: Model.bind().run.bind(x).spred(), "did you mean 'spread'"),
        (lambda x: x.audio.spread(), "aiodag.streamed(inp.name)"),
        (lambda x: aiodag.batch(maxsize=2), "did you mean 'max_size'"),
        (lambda x: aiodag.Autoscale(mx=2), "Autoscale() got an unexpected keyword argument 'mx' (did you mean 'max'"),
        (lambda x: Model.bind().rn.bind(x), "(did you mean 'run'?); these are: run, pause"),
        (lambda x: Model.bind().run.bind(txet=x), "did you mean 'text'"),
        (lambda x: Model.bind(wieghts=1), "did you mean 'weights'"),
        (lambda x: Model.options(replica=2), "did you mean 'replicas'"),
        (lambda x: aiodag.compile(Model.bind().run.bind(x), max_in_flight=2), "did you mean 'max_inflight'"),
    ],
)
def test_a_mistake_in_a_graph(mistake, advice):
    with pytest.raises((aiodag.GraphError, TypeError)) as caught:
        graph_of(mistake)
    assert advice in str(caught.value)


def test_an_actors_class_still_works_as_a_plain_one():
    assert Model().run("a") == {"text": "a"}


async def test_a_misspelt_input_and_a_breakpoint(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    model = Model.bind()
    async with aiodag.compile(graph_of(lambda inp: model.run.bind(inp.text)), launcher="local") as dag:
        with pytest.raises(TypeError, match="did you mean 'text'"):
            await dag.execute(txt="a")
        with pytest.raises(aiodag.NodeError, match='launcher="inline"'):
            await dag.call(model.pause)
        assert await dag.execute(text="a") == {"text": "a"}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda graph, future: future,
        lambda graph, future: {"answers": [future]},
        lambda graph, future: future["text"],
        lambda graph, future: future.upper(),
        lambda graph, future: list(future),
        lambda graph, future: Answer(future),
        lambda graph, future: graph.execute(future).result(),
    ],
)
async def test_a_missing_await_in_a_flow(misuse):
    @aiodag.flow(model=graph_of(Kit.bind().echo.bind))
    async def forgetful(model, text):
        return misuse(model, model.execute(text))

    async with aiodag.compile(forgetful, launcher="inline") as dag:
        with pytest.raises(aiodag.NodeError, match=r"forgetful lacks an await.*`result = await model\.execute"):
            await dag.execute("a")


async def test_other_wrong_uses_of_a_flows_graph():
    @aiodag.flow(model=graph_of(Kit.bind().echo.bind))
    async def careless(model, way):
        if way == "text":
            return f"{(future := model.execute(1))}"[:13], await future
        return [lambda: model(1), lambda: list(model.stream(1))][way]()

    async with aiodag.compile(careless, launcher="inline") as dag:
        with pytest.warns(RuntimeWarning, match="result = await"):
            assert await dag.execute("text") == ("<ResultFuture", 1)
        for way in range(2):
            with pytest.raises(aiodag.NodeError, match=r"misuses a graph.*async for item in model\.stream"):
                await dag.execute(way)


def test_a_plan_as_a_cells_value():
    plan = aiodag.plan(graph_of(Model.options(name="<b>").bind().run.bind))
    assert repr(plan) == str(plan)
    assert plan._repr_html_().startswith("<pre>graph(")
    assert "&lt;b&gt;" in plan._repr_html_()


async def test_a_flows_body_runs_with_stand_ins():
    @aiodag.flow(search=graph_of(Kit.bind().echo.bind), write=graph_of(Kit.bind().count.bind))
    async def answer(search, write, questions: AsyncIterator[str], mark="."):
        async for question in questions:
            async for word in write.stream(await search.execute(question)):
                yield word + mark

    async def write(text):
        for word in text.split():
            yield word

    assert [each async for each in answer(["a b", "c"], search=str.upper, write=write)] == ["A.", "B.", "C."]
    with pytest.raises(TypeError, match=r"aiodag\.compile\(answer\).*search=function"):
        answer(["a"])


PROGRAM = """
import asyncio, aiodag

def load():
    raise ValueError("no weights")

@aiodag.actor
class Model:
    def __init__(self):
        load()

    def run(self, x): ...

with aiodag.InputNode() as inp:
    graph = Model.bind().run.bind(inp)

async def main():
    async with aiodag.compile(graph): ...

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.slow
def test_a_constructor_or_an_import_that_raises_shows_the_users_frames(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "broken.py").write_text(f"{PROGRAM}\nload()")
    script = subprocess.run([sys.executable, "app.py"], cwd=tmp_path, capture_output=True, text=True).stderr
    served, imported, misspelt = (
        run_command("serve", "--port=0", target, cwd=tmp_path).stderr
        for target in ("app:graph", "broken:graph", "app:grpah")
    )
    for text, most_lines in [(script, 30), (served, 12), (imported, 12)]:
        assert '.py", line 5, in load\n    raise ValueError("no weights")' in text
        assert len(text.splitlines()) <= most_lines, text
    assert "did you mean 'graph'" in misspelt


@aiodag.actor
class Words:
    def split(self, text):
        yield from text.split()

    async def join(self, words: AsyncIterator[str]):
        return "".join([each async for each in words])


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_stream_that_is_bound_to_an_async_iterator_without_whole_gets_a_warning(is_whole, caplog):
    actor = Words.bind()
    with aiodag.InputNode() as inp:
        words = actor.split.bind(inp)
        aiodag.plan(actor.join.bind(aiodag.whole(words) if is_whole else words))
    assert ("'words' is annotated as an async iterator" in caplog.text) != is_whole


def test_binding_a_flow_says_what_to_do_instead():
    @aiodag.flow
    async def chat(): ...

    assert not hasattr(chat, "bind")
    with pytest.raises(aiodag.GraphError, match=r"chat is a flow.*model\.actor\.chat\.bind"):
        chat.bind()


def test_a_keyword_that_is_passed_by_position_is_named():
    with aiodag.InputNode() as inp:
        inputs = aiodag.plan(Model.bind().run.bind(inp.text)).inputs
    with pytest.raises(TypeError, match=r"Pass these by keyword: text=\.\.\."):
        inputs.match(["hello"], {})
