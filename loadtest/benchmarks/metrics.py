"""`python -m benchmarks.metrics` measures the server with and without its counting of requests.

The difference is far smaller than a shared machine's noise, so two servers take many short turns.
"""

import json
from statistics import median

from benchmarks.over_http import OURS, wrk
from benchmarks.servers import server
from benchmarks.work import CONNECTIONS, Figures

_TURNS = 8


def main() -> Figures:
    samples: dict[str, list[float]] = {}
    with server(OURS, "/readyz") as (metered, _), server([*OURS, "--no-metrics"], "/readyz") as (unmetered, _):
        for _ in range(_TURNS):
            for suffix, root in (("", metered), ("_baseline", unmetered)):
                samples.setdefault(f"p50{suffix}", []).append(wrk(f"{root}/graphs/echo", 1, 1)[0])
                samples.setdefault(f"rate{suffix}", []).append(wrk(f"{root}/graphs/echo", CONNECTIONS, 1)[2])
    return {name: median(each) for name, each in samples.items()}


if __name__ == "__main__":
    print(json.dumps(main()))
