"""Kills actors under checked load: `python -m chaos`."""
