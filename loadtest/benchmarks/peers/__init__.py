"""The peers, each at its best setting. They run in an environment of their own, which does not have aiodag."""
