"""What training reads for each image: its stored grid or, for fine-tuning, its pixels."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ray_caption.artifacts.backbone_files import Preprocessing
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.images.loading import load_pixels
from ray_caption.storage.tables import FEATURES, PartTable, conform, open_parquet

Indices = NDArray[np.int64]


class InputStore(Protocol):
    """What training reads for each image: its grid, or its pixels."""

    def groups(self, indices: Indices) -> Indices:
        """A number for each image. Images with the same number are cheapest to read together."""

    def select(self, indices: Indices) -> "InputStore": ...

    @property
    def nbytes(self) -> int: ...

    def read(self) -> NDArray[Any]: ...


@dataclass(frozen=True)
class GridStore:
    """Where each image's stored grid is. Nothing is read until `read`."""

    parts: list[str]
    places: NDArray[np.int32]
    """The part, row group and row of each grid."""
    keys: NDArray[np.uint32]
    """A hash of each grid's `uri` and version. `extract` may move rows while a run reads them."""
    shape: tuple[int, int]
    """The cells, and the width of each with the pooled vector."""

    def groups(self, indices: Indices) -> Indices:
        return np.unique(self.places[indices, :2], axis=0, return_inverse=True)[1].ravel()

    @property
    def nbytes(self) -> int:
        return 2 * len(self.places) * self.shape[0] * self.shape[1]

    def select(self, indices: Indices) -> "GridStore":
        return GridStore(self.parts, self.places[indices], self.keys[indices], self.shape)

    def read(self) -> NDArray[np.float16]:
        """All of this store's grids, in its order, as `Features.grids` gives them."""
        grids = np.empty((len(self.places), *self.shape), np.float16)
        for index, (cells, pooled) in self._rows(["grid", "pooled"]):
            cell_width = self.shape[1] - len(pooled)
            grids[index, :, :cell_width], grids[index, :, cell_width:] = cells.reshape(-1, cell_width), pooled
        return grids

    def read_pooled(self, width: int) -> NDArray[np.float16]:
        """Only the pooled vectors. A row that has no such column has the vector at the end of each cell."""
        pooled = np.empty((len(self.places), width), np.float16)
        is_read = np.zeros(len(pooled), np.bool_)
        for index, (vector,) in self._rows(["pooled"]):
            if len(vector):
                pooled[index], is_read[index] = vector, True
        for index, (cells,) in self.select(others := np.flatnonzero(~is_read))._rows(["grid"]):
            pooled[others[index]] = cells[-width:]
        return pooled

    def _rows(self, columns: list[str]) -> Iterator[tuple[int, list[NDArray[np.float16]]]]:
        """Each image's place in the store, and its values. Each row group is read once."""
        parts, groups, rows = self.places.T
        for part in np.unique(parts):
            path, in_part = self.parts[part], np.flatnonzero(parts == part)
            try:
                with open_parquet(path) as parquet:
                    for group in np.unique(groups[in_part]):
                        if group >= parquet.num_row_groups:
                            raise _changed(path)
                        table = _read_group(parquet, group, ["uri", "source_version", *columns])
                        keys = list(map(_key, table["uri"].to_pylist(), table["source_version"].to_pylist()))
                        for index in in_part[groups[in_part] == group]:
                            if rows[index] >= len(keys) or keys[rows[index]] != self.keys[index]:
                                raise _changed(path)
                            yield index, [_floats(table[name][rows[index]]) for name in columns]
            except (FileNotFoundError, FileExistsError):  # It is gone, or was replaced between two requests.
                raise _changed(path) from None


def _read_group(parquet: pq.ParquetFile, group: int, columns: list[str]) -> pa.Table:
    return conform(parquet.read_row_group(group, columns, use_threads=False), pa.schema(map(FEATURES.field, columns)))


def _floats(value: pa.Scalar) -> NDArray[np.float16]:
    return np.frombuffer(value.as_buffer() or b"", np.float16)


def _key(uri: str, version: str) -> int:
    return zlib.crc32(f"{uri} {version}".encode())


def _changed(part: str) -> RayCaptionError:
    return RayCaptionError(
        f"{part} changed while it was being read, so its grids no longer match their images. "
        "Nothing was learned from them. Let `extract` finish, and then run `topics` and `train` again."
    )


@dataclass(frozen=True)
class Located:
    store: GridStore
    versions: dict[str, str]
    """The source version of each image that has a grid, in the store's order."""
    failed: list[str]
    """The images that have an error in place of a grid."""


def locate_grids(table: PartTable, uris: Sequence[str]) -> Located:
    parts, rows, shape = table.parts(), {}, (0, 0)
    for number, path in enumerate(parts):
        with open_parquet(path) as parquet:
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            places = [(number, group, row) for group, size in enumerate(sizes) for row in range(size)]
            for place, row in zip(places, parquet.read(["uri", "shape", "source_version"]).to_pylist(), strict=True):
                rows[row["uri"]] = (place, row["source_version"]) if row["shape"] else None
                if row["shape"] and shape == (0, 0):
                    pooled = _floats(_read_group(parquet, place[1], ["pooled"])["pooled"][place[2]])
                    shape = (row["shape"][0], row["shape"][1] + len(pooled))
    found = {uri: row for uri in uris if (row := rows.get(uri))}
    locations = np.array([place for place, _ in found.values()], np.int32).reshape(-1, 3)
    keys = np.array([_key(uri, version) for uri, (_, version) in found.items()], np.uint32)
    return Located(
        GridStore(parts, locations, keys, shape),
        {uri: version for uri, (_, version) in found.items()},
        [uri for uri in uris if uri in rows and uri not in found],
    )


@dataclass(frozen=True)
class PixelStore:
    """Photos, which are read and decoded anew each epoch."""

    uris: list[str]
    preprocessing: Preprocessing

    def groups(self, indices: Indices) -> Indices:
        return indices

    def select(self, indices: Indices) -> "PixelStore":
        return PixelStore([self.uris[index] for index in indices], self.preprocessing)

    @property
    def nbytes(self) -> int:
        return len(self.uris) * self.preprocessing.size**2 * 3

    def read(self) -> NDArray[np.uint8]:
        pixels, errors = load_pixels(self.uris, self.preprocessing)
        if errors:
            raise InputError(f"Fine-tuning needs every photo that was extracted. {errors[0]}")
        return pixels
