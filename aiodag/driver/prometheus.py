"""Gathers the Prometheus metrics that actors keep, and labels each sample with where it comes from."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from aiodag.channels import frames
from aiodag.driver.members import Member
from aiodag.driver.replicas import Replica
from aiodag.errors import ActorDiedError

_ANSWER_SECONDS = 2.0
"""An actor that holds the GIL for longer is left out of this scrape."""


async def actor_metrics(name: str, replicas: Sequence[Replica]) -> list[Any]:
    asked = []
    for index, replica in enumerate(replicas):
        for rank, member in enumerate(ranks := replica.ranks):
            labels = {"actor": name, "replica": str(index)} | ({"rank": str(rank)} if len(ranks) > 1 else {})
            asked.append(_labelled_metrics(member, labels))
    return [family for families in await asyncio.gather(*asked) for family in families]


async def _labelled_metrics(member: Member, labels: dict[str, str]) -> list[Any]:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            families: list[Any] = await member.ask(frames.METRICS, link=member.reporter)
    except (TimeoutError, ActorDiedError):
        return []
    for family in families:
        family.samples = [each._replace(labels=_joined(each.labels, labels)) for each in family.samples]
    return families


def _joined(own: dict[str, str], added: dict[str, str]) -> dict[str, str]:
    """A label that is taken is renamed, as Prometheus does."""
    return {f"exported_{key}" if key in added else key: value for key, value in own.items()} | added
