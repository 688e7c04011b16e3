"""The page of `review`: its view of an output, its statistics and its server."""
