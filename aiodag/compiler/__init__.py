"""Turns a graph or a flow into a plan: a frozen value that can be printed, checked and then run."""
