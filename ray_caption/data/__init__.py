"""Annotations, words and images."""
