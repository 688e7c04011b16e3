"""Image decoding: from a file's bytes to the pixels that a model reads."""
