"""A load tester for HTTP servers that reply at once or stream. Its interface is the `aiodag-loadtest` command."""
