"""This package is the async HTTP client. It imports neither Ray nor torch."""

from aiodag.client.client import Client

__all__ = ["Client"]
