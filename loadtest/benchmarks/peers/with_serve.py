"""Runs Ray Serve in three deployments, with its throughput optimizations on and its access log off."""

import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import StreamingResponse

from benchmarks.private_ray import private_ray
from benchmarks.work import CONNECTIONS, SMALL

os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"


class Last:
    async def echo(self, value: Any) -> Any:
        return value

    async def repeat(self, count: int) -> AsyncIterator[Any]:
        for number in range(count):
            yield SMALL | {"id": number}


class Middle:
    def __init__(self, following: Any) -> None:
        self._echo = following.options(method_name="echo")
        self._repeat = following.options(method_name="repeat", stream=True)

    async def echo(self, value: Any) -> Any:
        return await self._echo.remote(value)

    async def repeat(self, count: int) -> AsyncIterator[Any]:
        async for item in self._repeat.remote(count):
            yield item


class First(Middle):
    async def __call__(self, request: Request) -> Any:
        if request.method == "GET":
            return "ready"
        body = await request.json()
        if request.url.path == "/echo":
            return await self.echo(body)
        events = (f"data: {json.dumps(item)}\n\n" async for item in self.repeat(body["count"]))
        return StreamingResponse(events, media_type="text/event-stream")


if __name__ == "__main__":
    with private_ray(log_to_driver=False):
        from ray import serve

        quiet = {"enable_access_log": False, "log_level": "ERROR"}
        port = int(sys.argv[-1].removeprefix("--port="))
        serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
        deploy = serve.deployment(max_ongoing_requests=2 * CONNECTIONS, ray_actor_options={"num_cpus": 0})
        serve.run(deploy(First).bind(deploy(Middle).bind(deploy(Last).bind())), logging_config=quiet)
        signal.pause()
