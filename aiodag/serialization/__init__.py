"""How values, arrays, tensors and exceptions become bytes, and come back."""
