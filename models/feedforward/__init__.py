"""Depth and Gaussians from single images: a network after VR-Drive, and hub depth models."""
