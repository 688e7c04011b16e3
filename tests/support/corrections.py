"""Correcting captions as a user does, from a table."""

import tempfile
from pathlib import Path

import pandas as pd

import ray_caption


def correct(output, captions, undo=False):
    """`captions` is by the photo's name, path or `uri`."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "corrections.csv"
        pd.DataFrame({"file_name": map(str, captions), "caption": captions.values()}).to_csv(table, index=False)
        return ray_caption.correct(output, table, undo=undo)
