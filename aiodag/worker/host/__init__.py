"""What surrounds the engine: the start and the end of a worker, its control thread, and its ranks."""
