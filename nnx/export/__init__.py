"""Writes a traced step in a format that other programs run."""
