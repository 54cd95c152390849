"""Using a trained network: outputs, Jacobians, streams and generation."""
