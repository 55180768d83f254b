"""Soaks a service with kills, scaling and updates under checked load: `python -m chaos`."""
