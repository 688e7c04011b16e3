"""Searching for settings: the space, the record of a search, and the choice of the next trial."""
