"""Compiles and caches kernels, and runs their tasks on threads."""
