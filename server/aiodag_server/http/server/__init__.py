"""The web server of `aiodag serve` is uvicorn, with limits on connections that no ASGI app can set."""
