"""The files that users write, or bring from other tools."""
