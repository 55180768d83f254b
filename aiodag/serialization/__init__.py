"""This package turns values, arrays, tensors and exceptions into bytes, and back."""
