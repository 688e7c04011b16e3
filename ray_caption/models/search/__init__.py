"""Choosing a caption's words, with any decoder."""
