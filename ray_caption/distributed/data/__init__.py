"""The batch job on Ray Data."""
