"""Fits a labelled scene's Gaussians to the log's images, and draws the result from any viewpoint."""
