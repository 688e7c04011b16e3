"""The exactly-once machinery under `extract` and `caption`: plan what is left, load it, commit the results."""
