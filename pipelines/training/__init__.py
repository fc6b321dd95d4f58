"""Training of the proposal lifter, the autoencoders and the denoiser."""
