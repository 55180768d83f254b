"""This package has the HTTP clients. It imports neither Ray nor torch."""

from aiodag.client.client import Client
from aiodag.client.sync import SyncClient

__all__ = ["Client", "SyncClient"]
