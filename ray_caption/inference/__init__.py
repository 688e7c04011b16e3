"""Pixels in; grids, topics and captions out."""
