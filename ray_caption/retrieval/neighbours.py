"""Pairs of near vectors, without comparing all pairs: k-means cuts the rows into small cells that overlap."""

import math
from collections.abc import Iterator

import numpy as np

from ray_caption.retrieval.vectors import Floats, Places, Vectors, principal_axes

_DIMENSIONS, _SAMPLE = 128, 20_000
_CELL_ROWS, _LEVELS, _CELLS_EACH = 256, 2, 3
_MOST_CELL_ROWS = 8 * _CELL_ROWS
_NEIGHBOURS = 4
_KMEANS_STEPS, _KMEANS_ROWS_EACH = 5, 32
_BLOCK = 16_384


def shortened(vectors: Vectors) -> Floats:
    """Unit vectors in the main directions, and without what all the photos have in common."""
    every = slice(None, None, max(1, len(vectors) // _SAMPLE))
    centre, axes = principal_axes(np.concatenate([part.read(every) for part in vectors.parts]), _DIMENSIONS)
    short = np.empty((len(vectors), axes.shape[1]), np.float32)
    for part, start in zip(vectors.parts, vectors.starts, strict=False):
        short[start : start + len(part.steps)] = unit((part.read() - centre) @ axes)
    return short


def unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def near_pairs(vectors: Floats, least_cosine: float) -> Places:
    """Each unit vector with its few nearest, as rows of two places. The lower place is first, and no pair repeats."""
    nearest = np.zeros((len(vectors), _NEIGHBOURS), np.intp)
    cosines = np.full(nearest.shape, -np.inf, np.float32)
    for cell in _cells(vectors, np.arange(len(vectors)), _LEVELS, np.random.default_rng(0)):
        inside = vectors[cell]
        among = inside @ inside.T
        np.fill_diagonal(among, -np.inf)
        columns, found_cosines = _largest(among, _NEIGHBOURS)
        found = cell[columns]
        known = np.where(np.isfinite(cosines[cell]), nearest[cell], -1)
        found_cosines[(found[:, :, None] == known[:, None]).any(axis=2)] = -np.inf
        columns, cosines[cell] = _largest(np.hstack([cosines[cell], found_cosines]), _NEIGHBOURS)
        nearest[cell] = np.take_along_axis(np.hstack([nearest[cell], found]), columns, axis=1)
    rows, ranks = np.nonzero(cosines >= least_cosine)
    return distinct(np.stack([rows, nearest[rows, ranks]], axis=1))


def distinct(pairs: Places) -> Places:
    """Each pair once and in order, with its lower place first."""
    keys = np.sort(pairs.min(axis=1) << 32 | pairs.max(axis=1))
    return np.stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], 1 << 32), axis=1)


def _largest(values: Floats, count: int) -> tuple[Places, Floats]:
    """Each row's largest, with their columns. It spoils `values`. For so few, this is faster than `argpartition`."""
    rows, columns, found = np.arange(len(values)), [], []
    for _ in range(count):
        columns.append(values.argmax(axis=1))
        found.append(values[rows, columns[-1]])
        values[rows, columns[-1]] = -np.inf
    return np.stack(columns, axis=1), np.stack(found, axis=1)


def _cells(vectors: Floats, rows: Places, levels: int, random: np.random.Generator) -> Iterator[Places]:
    if not levels or len(rows) <= _CELL_ROWS:
        # Equal vectors cannot be cut apart. Their pieces overlap, so that they still form one group.
        for start in range(0, len(rows) - 1, _MOST_CELL_ROWS - _CELL_ROWS):
            yield rows[start : start + _MOST_CELL_ROWS]
        return
    count = math.ceil(_CELLS_EACH * (len(rows) / _CELL_ROWS) ** (1 / levels))
    centres = _kmeans(vectors[random.choice(rows, count * _KMEANS_ROWS_EACH)], count)
    blocks = (vectors[rows[start : start + _BLOCK]] @ centres.T for start in range(0, len(rows), _BLOCK))
    chosen = np.concatenate([_largest(block, _CELLS_EACH)[0] for block in blocks]).ravel()
    by_cell = rows[np.argsort(chosen, kind="stable") // _CELLS_EACH]
    for cell in np.split(by_cell, np.bincount(chosen).cumsum()[:-1]):
        yield from _cells(vectors, cell, levels - 1, random)


def _kmeans(sample: Floats, count: int) -> Floats:
    """Not FAISS's, which on macOS cannot share a process with torch."""
    centres = sample[:count]
    for _ in range(_KMEANS_STEPS):
        centres = unit(np.eye(count, dtype=np.float32)[(sample @ centres.T).argmax(axis=1)].T @ sample)
    return centres
