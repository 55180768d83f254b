"""Runs what `aiodag serve` was given: in one process, or in a controller and its front ends."""
