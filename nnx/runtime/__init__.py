"""Layers with their variables: the forward pass, what tracing proves of it, and its programs."""
