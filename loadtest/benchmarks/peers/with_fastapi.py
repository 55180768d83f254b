"""Runs FastAPI on Compiled Graphs, with no validation or response model in the way."""

import contextlib
import sys
from collections.abc import AsyncIterator

import msgspec
import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.peers.compiled_graphs import chain
from benchmarks.private_ray import private_ray
from benchmarks.work import CONNECTIONS


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with chain([{}] * 3, CONNECTIONS, 0) as app.state.call:
        yield


async def echo(request: Request) -> Response:
    result = await app.state.call(msgspec.json.decode(await request.body()))
    return Response(msgspec.json.encode(result), media_type="application/json")


app = FastAPI(lifespan=lifespan)
app.add_route("/echo", echo, methods=["POST"])

if __name__ == "__main__":
    with private_ray():
        port = int(sys.argv[-1].removeprefix("--port="))
        uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, proxy_headers=False, server_header=False)
