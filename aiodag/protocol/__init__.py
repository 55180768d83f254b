"""Processes talk to each other in data frames and control messages."""
