"""The OpenAI API. A graph is a model if it has an input named `messages`, `prompt` or `texts`."""

from aiodag_server.protocols.openai.routes import OpenAI, error_reply

__all__ = ["OpenAI", "error_reply"]
