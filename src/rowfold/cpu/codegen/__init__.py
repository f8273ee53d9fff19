"""Emits LLVM IR on vectors of 16 lanes."""
