"""The controller keeps processes running, and keeps each open graph deployed on them. It sends no request."""
