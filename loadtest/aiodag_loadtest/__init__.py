"""This is a load tester for HTTP servers that reply at once or stream. Its interface is `aiodag-loadtest`."""
