"""Training of the reference detector."""
