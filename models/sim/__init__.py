"""Procedural drives with exact truth, for training, tests and the demo."""

from .drive import SimulatedDrive, simulate

__all__ = ["SimulatedDrive", "simulate"]
