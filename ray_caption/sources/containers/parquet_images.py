"""Images in a column of a Parquet file. A row's image is its member "ROW", and further ones are "ROW.1" and so on."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption.errors import InputError
from ray_caption.sources.text_tables import plain_name
from ray_caption.sources.uris import file_uri, member_uri
from ray_caption.storage import files
from ray_caption.storage.tables import open_parquet

_USUAL_NAMES = "image images jpg jpeg png webp img imagebytes imgbytes imagedata photo photos picture bytes content"


class Cell(NamedTuple):
    """One image of a row."""

    row: int
    place: int
    group: int
    data: bytes | None
    path: str | None
    """Hugging Face's datasets may hold only this."""

    def uri(self, container: str) -> str:
        is_url = self.path and files.split_scheme(self.path)[0] and not files.is_remote(self.path)
        if self.data or not self.path or is_url:  # Only a list's URLs are fetched.
            return member_uri("parquet", f"{self.row}.{self.place}" if self.place else str(self.row), container)
        beside = self.path if files.is_remote(self.path) else files.join(files.parent(container), self.path)
        return file_uri(files.normalise(beside))


def image_column(schema: pa.Schema, path: str) -> str | None:
    """The column of images: Hugging Face's struct of `bytes` and `path`, plain binary under a usual name, or lists."""
    usual = _USUAL_NAMES.split()
    structs, binaries = [], []
    for field in schema:
        is_list = pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
        kind = field.type.value_type if is_list else field.type
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            structs.append(field.name)
        elif kind in (pa.binary(), pa.large_binary()):
            binaries.append(field.name)
    known = [name for name in structs + binaries if plain_name(name) in usual]
    others = [name for name in structs if not any(word in name.lower() for word in ("audio", "video", "mask"))]
    if known:
        return min(known, key=lambda name: usual.index(plain_name(name)))
    if len(others) > 1:
        raise InputError(f"{path} may have its photos in {others[0]} or {others[1]}. Rename the right column to image.")
    return others[0] if others else None


def cells(parquet: pq.ParquetFile, path: str, first_row: int = 0) -> Iterator[Cell]:
    """In order, from the start of the row group that holds `first_row`."""
    column = image_column(parquet.schema_arrow, path)
    starts = group_starts(parquet)
    for group in range(parquet.num_row_groups if column else 0):
        if starts[group + 1] <= first_row:
            continue
        batches = parquet.iter_batches(16, row_groups=[group], columns=[column], use_threads=False)
        values = (value for batch in batches for value in batch[0].to_pylist())
        for row, value in enumerate(values, starts[group]):
            for place, image in enumerate(value if isinstance(value, list) else [value]):
                parts = image if isinstance(image, dict) else {"bytes": image}
                yield Cell(row, place, group, parts["bytes"], parts.get("path"))


def group_starts(parquet: pq.ParquetFile) -> list[int]:
    """The first row of each row group, and then the number of rows."""
    sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
    return list(itertools.accumulate(sizes, initial=0))


def position(member: str) -> tuple[int, int]:
    """A member's row, and its place in the row. A name that is neither lies beyond every row."""
    row, _, place = member.partition(".")
    is_valid = row.isdecimal() and (place or "0").isdecimal() and len(member) < 19
    return (int(row), int(place or 0)) if is_valid else (sys.maxsize, 0)


def read_parquet_images(path: str, positions: Sequence[tuple[int, int]]) -> Iterator[bytes | None]:
    """Stream the images at rising positions. None stands for one that the file lacks."""
    with open_parquet(path) as parquet:
        stream, cell = cells(parquet, path, positions[0][0]), None
        for wanted in positions:
            while cell is None or cell[:2] < wanted:
                cell = next(stream, None)
                if cell is None:
                    break
            yield (cell.data or b"") if cell and cell[:2] == wanted else None
