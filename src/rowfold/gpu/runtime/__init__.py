"""Compiles kernels and launches them."""
