"""The web server of `aiodag serve`. It is uvicorn, with limits on connections that no ASGI app can set."""
