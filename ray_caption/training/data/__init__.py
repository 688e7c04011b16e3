"""What training learns from, and the order in which it is read."""
