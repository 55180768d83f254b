"""The Open Inference Protocol v2, which KServe and Triton speak. Every graph is a model, of version 1."""

from aiodag_server.protocols.inference.routes import Inference, error_reply

__all__ = ["Inference", "error_reply"]
