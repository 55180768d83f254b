"""The data plane: how values and signals get from one place to another. It knows nothing of graphs."""
