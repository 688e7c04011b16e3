"""Captions in other tools' formats: tables, sidecars and training sets."""
