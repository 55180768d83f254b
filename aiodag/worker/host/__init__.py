"""This package surrounds the engine with a worker's start and end, its control thread, and its ranks."""
