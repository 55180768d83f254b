"""Transfers and collectives. This package loads torch, so only an actor whose graph needs it imports it."""
