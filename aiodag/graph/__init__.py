"""Users write graphs with these actors, nodes and flows. Nothing here starts a process or does I/O."""
