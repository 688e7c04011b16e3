"""The training loop that each worker runs, and its parts."""
