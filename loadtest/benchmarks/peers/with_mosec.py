"""Runs Mosec in three stages. Its first argument is the batch size."""

import sys
from typing import Any

import mosec


class Echo(mosec.Worker):  # type: ignore[misc]
    def forward(self, data: Any) -> Any:
        return data


if __name__ == "__main__":
    size = int(sys.argv[1])
    sys.argv[1:] = ["--address=127.0.0.1", sys.argv[-1], "--log-level=error"]
    server = mosec.Server()
    for _ in range(3):
        server.append_worker(Echo, max_batch_size=size, max_wait_time=1)
    server.run()
