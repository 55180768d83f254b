"""FastAPI on Compiled Graphs, with no validation or response model in the way."""

import contextlib
from collections.abc import AsyncIterator

import msgspec
from fastapi import FastAPI, Request, Response

from benchmarks.chains import ray_chain
from benchmarks.over_http import CONNECTIONS


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with ray_chain(3, CONNECTIONS, 0) as app.state.call:
        yield


async def echo(request: Request) -> Response:
    result = await app.state.call(msgspec.json.decode(await request.body()))
    return Response(msgspec.json.encode(result), media_type="application/json")


app = FastAPI(lifespan=lifespan)
app.add_route("/graphs/echo", echo, methods=["POST"])
