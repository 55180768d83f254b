"""This package gets frames from one process to another. It knows nothing of graphs."""
