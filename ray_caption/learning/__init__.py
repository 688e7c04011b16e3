"""Training: batches, losses, loops and checkpoints."""
