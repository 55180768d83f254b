"""This part of aiodag runs in the program that opens a graph and sends it requests."""
