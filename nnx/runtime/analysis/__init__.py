"""What the traced graph proves about layers. `nnx.runtime.structure` gathers the results."""
