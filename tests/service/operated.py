"""A small service whose source the tests edit while it runs."""

import contextlib
import re

from tests.service.serving import serve_command, session_with
from tests.support import until

MODELS = """
import asyncio, os, pathlib, time
import aiodag, pydantic

class Answer(pydantic.BaseModel):
    weights: str
    pid: int

class Refused(Exception):
    pass

@aiodag.actor(name="model")
class Model:
    def __init__(self, weights):
        if weights == "broken":
            raise ValueError("these weights are broken")
        if weights == "stuck":
            pathlib.Path(__file__).with_name("stuck").touch()
            time.sleep(600)
        while pathlib.Path(__file__).with_name("held").exists():
            pathlib.Path(__file__).with_name("starting").touch()
            time.sleep(0.005)
        self.weights = weights

    async def run(self, gate: str = "", refuses: bool = False) -> Answer:
        try:
            while gate and os.path.exists(gate):
                await asyncio.sleep(0.005)
        except asyncio.CancelledError:
            pathlib.Path(gate + ".cancelled").touch()
            raise
        if refuses:
            raise Refused
        return Answer(weights=self.weights, pid=os.getpid())
"""

GRAPHS = """
import os
import aiodag, prometheus_client
from models import Answer, Model, Refused

CALLS = prometheus_client.Counter("flow_calls", "Calls of the flow")

with aiodag.InputNode() as inp:
    graph = Model.bind("w1").run.bind(inp.gate, inp.refuses)

@aiodag.flow(graph=graph)
async def ask(graph, gate: str = "", refuses: bool = False):
    CALLS.inc()
    try:
        answer = await graph.execute(gate=gate, refuses=refuses)
    except Refused:
        return {"flow": "f1", "weights": "refused"}
    assert isinstance(answer, Answer)
    return {"flow": "f1", "front_end": os.getpid(), **answer.model_dump()}

served = {"ask": ask, "graph": graph}
"""

APP = """
import contextlib, os
import aiodag, aiodag_server, fastapi
from models import Model

with aiodag.InputNode() as inp:
    graph = Model.bind("w1").run.bind(inp.gate)

@contextlib.asynccontextmanager
async def lifespan(app):
    async with aiodag.compile(graph) as dag:
        yield {"dag": dag}

app = fastapi.FastAPI(lifespan=lifespan)

@app.post("/graphs/ask")
async def ask(request: fastapi.Request, body: dict):
    answer = await request.state.dag.execute(**body)
    return {"flow": "f1", "front_end": os.getpid(), **answer.model_dump()}
"""


class Operated:
    def __init__(self, folder, process, url, http):
        self.folder, self.process, self.url, self.http = folder, process, url, http

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def edit(self, old, new, file="service.py"):
        text = (self.folder / file).read_text()
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))

    async def reloaded(self, cause):
        """Calls `cause`, and gives what the log says from then until the reload has ended."""
        start = len(self.log)
        cause()
        await until(lambda: re.search("Updated after|the old version goes on", self.log[start:]))
        return self.log[start:]

    async def ask(self, name="ask", http=None, **inputs):
        async with (http or self.http).post(f"/graphs/{name}", json=inputs) as response:
            return await response.json() if response.status == 200 else response.status

    async def metric(self, sample):
        async with self.http.get("/metrics") as response:
            return sum(map(float, re.findall(rf"^{sample}\S* (\S+)$", await response.text(), re.M)))


@contextlib.asynccontextmanager
async def operated(folder, *flags, source=GRAPHS, name="served"):
    (folder / "models.py").write_text(MODELS)
    (folder / "service.py").write_text(source)
    with serve_command(f"{folder / 'service.py'}:{name}", *flags, log=folder / "log") as (process, url):
        async with session_with(url) as http:
            yield Operated(folder, process, url, http)
