"""The networks that write captions, one to a module, and the layers that they share."""
