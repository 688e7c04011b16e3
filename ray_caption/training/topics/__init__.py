"""Making a topic extractor and a topic set."""
