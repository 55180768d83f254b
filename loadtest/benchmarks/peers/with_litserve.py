"""Runs LitServe with one worker, because it has no stages."""

import sys
from typing import Any

import litserve


class Echo(litserve.LitAPI):  # type: ignore[misc]
    def predict(self, value: Any) -> Any:
        return value


if __name__ == "__main__":
    port = int(sys.argv[-1].removeprefix("--port="))
    server = litserve.LitServer(Echo(), accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False, access_log=False)
