"""What runs in each actor: its object, and the scheduling of its calls."""
