"""Training of the network that predicts Gaussians from images."""
