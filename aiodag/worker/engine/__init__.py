"""The engine runs requests, on the actor's own thread."""
