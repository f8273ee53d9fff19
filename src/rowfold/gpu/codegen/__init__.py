"""Emits Triton from the view of a single thread."""
