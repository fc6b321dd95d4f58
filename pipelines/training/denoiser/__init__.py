"""Training of the autoencoders and the denoiser."""
