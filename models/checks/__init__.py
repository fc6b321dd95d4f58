"""Checks of a log and its labels that need no ground truth. Importing this loads only their result type."""

from .result import NAMES, Check

__all__ = ["NAMES", "Check"]
