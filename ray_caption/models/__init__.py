"""The networks, beam search and the model folder."""
