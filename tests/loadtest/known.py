"""A server that does exactly what each request's body says, and the load tester as a process."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass

from aiohttp import web

from tests.support import PATIENCE, ROOT

EVENTS = "text/event-stream"


class KnownServer:
    """A body may hold `delay`, `status`, `text`, `gather` (wait until so many have come) and `serial` (queue for the
    delay); or a `type` with `steps`, which are text to send, seconds to wait, or None to break the connection."""

    def __init__(self):
        self.url = ""
        self.bodies, self.headers, self.times = [], [], []
        self.open = self.most_open = self.abandoned = 0
        self._gathered, self._turn = asyncio.Event(), asyncio.Lock()

    async def handle(self, request):
        body = json.loads(await request.read() or "{}")
        self.bodies.append(body)
        self.headers.append(request.headers)
        self.times.append(time.monotonic())
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if "gather" in body:
                if len(self.bodies) >= body["gather"]:
                    self._gathered.set()
                await self._gathered.wait()
            async with self._turn if body.get("serial") else contextlib.nullcontext():
                await asyncio.sleep(body.get("delay", 0))
            if "steps" in body:
                return await self._stream(request, body)
            return web.Response(status=body.get("status", 200), text=body.get("text", "ok"))
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        finally:
            self.open -= 1

    async def _stream(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": body.get("type", EVENTS)})
        await response.prepare(request)
        for step in body["steps"]:
            if step is None:
                request.transport.close()
            elif isinstance(step, str):
                await response.write(step.encode())
            else:
                await asyncio.sleep(step)
        return response

    @contextlib.asynccontextmanager
    async def serving(self):
        runner = web.ServerRunner(web.Server(self.handle, handler_cancellation=True, access_log=None))
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/run"
            yield self
        finally:
            await runner.cleanup()


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    report: dict


class Command:
    """Keywords are flags. A dict is sent as JSON, and a list of `inputs` is saved as JSON Lines."""

    def __init__(self, folder):
        self._folder = folder
        self._runs = 0

    async def __call__(self, url, *arguments, **flags):
        async with self.started(url, *arguments, **flags) as (_, finish):
            return await finish()

    @contextlib.asynccontextmanager
    async def started(self, url, *arguments, environment=None, **flags):
        self._runs += 1
        report, inputs = self._folder / f"report{self._runs}.json", self._folder / f"inputs{self._runs}.jsonl"
        if isinstance(flags.get("inputs"), list):
            inputs.write_text("".join(json.dumps(each) + "\n" for each in flags["inputs"]))
            flags["inputs"] = inputs
        arguments += tuple(
            f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
            for name, value in flags.items()
        )
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "aiodag_loadtest", url, f"--json={report}", *arguments),
            env=os.environ | {"PYTHONPATH": str(ROOT / "loadtest")} | (environment or {}),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )

        async def finish():
            stdout, stderr = await asyncio.wait_for(process.communicate(), PATIENCE)
            assert b"Traceback" not in stderr and b"Warning" not in stderr, stderr.decode()
            written = json.loads(report.read_text()) if report.exists() else None
            return Finished(process.returncode, stdout.decode(), stderr.decode(), written)

        try:
            yield process, finish
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()
