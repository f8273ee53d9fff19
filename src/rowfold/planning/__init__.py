"""Turns a call into kernel launches, knowing only shapes, strides and types."""
