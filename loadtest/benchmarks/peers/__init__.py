"""Each peer is at its best setting. The peers run in an environment of their own, which does not have aiodag."""
