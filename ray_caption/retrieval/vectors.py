"""An output's embeddings, as the index keeps them: one byte for each number, in a file for each part."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_caption.artifacts.caption_output import EMBEDDING, model_column_names
from ray_caption.artifacts.recipe import Recipe
from ray_caption.storage import files

Floats = NDArray[np.float32]
Places = NDArray[np.intp]
_FEW_ROWS = 64
"""Of a part, one row in so many."""


def embeddings_of(rows: pa.Table, recipe: Recipe) -> tuple[Places, Floats]:
    """The rows whose vectors are of the recipe's kind, and those vectors. The table needs its `run_id`.

    A row that awaits an upgrade is left out, since it may have another model's vector, or another kind of vector.
    """
    name = model_column_names(rows.schema).get(EMBEDDING.name)
    if name:
        is_usable = pc.and_(rows[name].is_valid(), pc.greater_equal(rows["run_id"], recipe.stale_before))
        if len(places := np.flatnonzero(is_usable.to_numpy())):
            return places, pc.list_flatten(rows[name].take(places)).to_numpy().reshape(len(places), -1)
    return np.empty(0, np.intp), np.empty((0, 0), np.float32)


def save_array(path: Path, values: NDArray[np.generic]) -> None:
    with files.open_write(str(path)) as file:
        np.save(file, values, allow_pickle=False)


def map_array(path: Path) -> NDArray[np.uint8]:
    return np.asarray(np.load(path, mmap_mode="r"))


class PartVectors(NamedTuple):
    """Each dimension's range is cut into 255 steps. The steps stay on disk until they are read."""

    name: str
    lowest: Floats
    step: Floats
    steps: NDArray[np.uint8]
    path: str

    @staticmethod
    def save(folder: Path, name: str, vectors: Floats) -> None:
        lowest = vectors.min(axis=0)
        step = np.maximum((vectors.max(axis=0) - lowest) / 255, 1e-9)
        save_array(folder / f"{name}.range.npy", np.stack([lowest, step]))
        save_array(folder / f"{name}.steps.npy", np.rint((vectors - lowest) / step).astype(np.uint8, "C"))

    @classmethod
    def load(cls, folder: Path, name: str) -> "PartVectors":
        lowest, step = np.load(folder / f"{name}.range.npy")
        path = folder / f"{name}.steps.npy"
        return cls(name, lowest, step, map_array(path), str(path))

    def steps_of(self, rows: Places) -> NDArray[np.uint8]:
        """A few rows are read singly. Through the map, each would bring 64 KB of its neighbours into memory."""
        if len(rows) > len(self.steps) // _FEW_ROWS:
            return self.steps[rows]
        width = self.steps.shape[1]
        with open(self.path, "rb", buffering=0) as file:
            first = file.seek(-self.steps.nbytes, os.SEEK_END)
            data = b"".join([os.pread(file.fileno(), width, first + row * width) for row in rows.tolist()])
        return np.frombuffer(data, np.uint8).reshape(-1, width)

    def read(self, rows: slice = slice(None)) -> Floats:
        return self.lowest + self.step * self.steps[rows].astype(np.float32)


class Vectors:
    """Those of all parts. A vector's place counts through the parts in order."""

    def __init__(self, parts: Sequence[PartVectors]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.steps) for part in parts)])
        self._lowest, self._step = np.stack([part.lowest for part in parts]), np.stack([part.step for part in parts])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def cosines(self, query: Floats, places: Places) -> Floats:
        """The places must be in rising order."""
        cuts, weights = np.searchsorted(places, self.starts), self._step * query
        cosines = np.repeat(self._lowest @ query, np.diff(cuts))
        rows = places - np.repeat(self.starts[:-1], np.diff(cuts))
        for part, own_weights, first, last in zip(self.parts, weights, cuts, cuts[1:], strict=False):
            if last > first:
                cosines[first:last] += part.steps_of(rows[first:last]).astype(np.float32) @ own_weights
        return cosines


def principal_axes(sample: Floats, count: int) -> tuple[Floats, Floats]:
    """The sample's mean, and as columns the directions in which it varies most."""
    centre = sample.mean(axis=0)
    _, axes = np.linalg.eigh((sample - centre).T @ (sample - centre))
    return centre, np.ascontiguousarray(axes[:, ::-1][:, :count])
