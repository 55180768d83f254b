from aiodag_loadtest.cli import app

app(prog_name="aiodag-loadtest")
