"""Scalar mathematics, written once and run on any device."""
