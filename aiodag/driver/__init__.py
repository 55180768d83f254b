"""The part of aiodag that runs in the program which opens a graph, and sends it requests."""
