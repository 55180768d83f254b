"""A client admits requests, routes them to workers, and delivers their results."""
