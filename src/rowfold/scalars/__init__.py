"""Symbolic scalars. Arithmetic on one emits an instruction, records a formula, or calls NumPy."""
