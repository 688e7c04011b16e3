"""Finding photos in a caption output: by a text, by another photo, or as copies of each other."""
