"""What processes say to each other: data frames, and control messages."""
