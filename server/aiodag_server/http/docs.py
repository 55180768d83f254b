"""Serves /docs and /redoc. They need no internet, and their URLs are relative, so they work behind any path prefix."""

from importlib import resources

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

_SCHEMA = "docs/openapi.json"
_ICON = "console/icon.svg"
_FILES = "docs/static"


def add_routes(app: FastAPI) -> None:
    async def swagger(_: Request) -> Response:
        """Shows the API in Swagger UI, with each graph's inputs. The page needs no internet."""
        return get_swagger_ui_html(
            openapi_url=_SCHEMA,
            title=app.title,
            swagger_js_url=f"{_FILES}/swagger-ui-bundle.js",
            swagger_css_url=f"{_FILES}/swagger-ui.css",
            swagger_favicon_url=_ICON,
            swagger_ui_parameters=app.swagger_ui_parameters,
        )

    async def redoc(_: Request) -> Response:
        """Shows the API in ReDoc."""
        return get_redoc_html(
            openapi_url=_SCHEMA,
            title=app.title,
            redoc_js_url=f"{_FILES}/redoc.standalone.js",
            redoc_favicon_url=_ICON,
            with_google_fonts=False,
        )

    async def schema(_: Request) -> Response:
        """Gives the OpenAPI document in the form that those two pages load."""
        # They resolve a server's URL against this one's, so their requests keep a proxy's prefix.
        return JSONResponse({"servers": [{"url": ".."}]} | app.openapi())

    for path, endpoint in (("/docs", swagger), ("/redoc", redoc), (f"/{_SCHEMA}", schema)):
        app.add_route(path, endpoint, include_in_schema=False)
    app.mount(f"/{_FILES}", StaticFiles(directory=str(resources.files("fastapi_offline") / "static")))
