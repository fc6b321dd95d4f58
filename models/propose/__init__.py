"""A noisy scene from a log and its 2D evidence: ground, points above it, and candidate tracks over the whole log."""

from .proposal import propose
from .slots import Draft

__all__ = ["Draft", "propose"]
