from aiodag_server.cli import app

app(prog_name="aiodag")
