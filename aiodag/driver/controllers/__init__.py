"""A Dag reaches its actors through a controller, which is in its own process or in another."""
