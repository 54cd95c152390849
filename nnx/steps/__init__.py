"""`nnx.jit`: steps that users write themselves, over any number of models."""
