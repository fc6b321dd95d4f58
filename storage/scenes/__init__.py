"""Scenes as files: a version's splats, and the model's scene before the filter."""
