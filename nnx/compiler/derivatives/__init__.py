"""Derivatives of traced functions: forward mode, reverse mode, and stacks of vectors."""
