"""Each feature, on a small and a large input, beside the peers that do the same work."""
