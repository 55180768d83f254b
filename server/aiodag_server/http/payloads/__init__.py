"""Converts between the bytes of bodies and replies and the values that graphs take and return."""
