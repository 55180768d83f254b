"""Finds what the machines that will run a model's actors offer. With Ray, this machine may be none of them."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

_ANSWER_SECONDS = 30
_ASK_RAY = "import json, ray; ray.init(address='auto'); print('\\n' + json.dumps(ray.nodes(), default=str))"


@dataclass(frozen=True)
class Cluster:
    gpus: int
    """All its nodes together have this many GPUs."""
    cores: int | None
    """Its smallest node that offers any cores has this many."""


def ray_cluster(launcher: str) -> Cluster | None:
    """Return None if that launcher keeps the actors on this machine. It decides "auto" as `aiodag.compile` does."""
    ray = sys.modules.get("ray")
    if launcher in ("auto", "ray") and ray and ray.is_initialized():
        nodes = ray.nodes()
    elif launcher == "ray" or (launcher == "auto" and os.environ.get("RAY_ADDRESS")):
        if (nodes := _ask_in_another_process()) is None:
            return None
    else:
        return None
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    cores = min((int(each["CPU"]) for each in offers if each.get("CPU", 0) >= 1), default=None)
    return Cluster(sum(int(each.get("GPU", 0)) for each in offers), cores)


def _ask_in_another_process() -> Any:
    """Connecting here would make the program's own later `ray.init()` fail."""
    try:
        command = [sys.executable, "-P", "-c", _ASK_RAY]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ANSWER_SECONDS)
    except subprocess.SubprocessError:
        logging.getLogger("aiodag").warning("Ray did not say what its nodes have, so models are sized for this machine")
        return None
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("[{")))
