"""How frames get from one process to another. This package knows nothing of graphs."""
