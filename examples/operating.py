"""A service to scale and to update while it runs. docs/operating.md shows how.

aiodag serve examples/operating.py:build --set weights=/tmp/current --admin-key secret
"""

import os
import time
from pathlib import Path

import aiodag


@aiodag.actor(name="model")
class Model:
    def __init__(self, weights: str):
        self.weights = weights  # A real model would load them here.

    def check_health(self):
        if not self.weights:
            raise ValueError("no weights are loaded")

    def predict(self, text: str) -> dict:
        time.sleep(0.05)
        return {"length": len(text), "weights": self.weights, "pid": os.getpid()}


def build(weights: Path):
    """`weights` is a file that names the weights to serve. It is read again on each reload."""
    model = Model.bind(weights.read_text().strip())
    with aiodag.InputNode() as inp:
        return {"predict": model.predict.bind(inp.text)}
