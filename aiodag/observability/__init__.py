"""Metrics, traces, timelines, and the diagnosis of slow requests."""
