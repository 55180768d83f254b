"""What runs in the caller: it starts actors, admits requests and hands back their results."""
