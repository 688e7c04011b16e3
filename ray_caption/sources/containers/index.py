"""Indexes of the images inside other files: tar shards, and Parquet with a column of images."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.parquet_images import cells
from ray_caption.sources.containers.shards import shard_members
from ray_caption.sources.containers.zips import zip_images, zip_version
from ray_caption.sources.uris import is_image_name, member_uri
from ray_caption.storage import files
from ray_caption.storage.tables import open_parquet

CONTAINER_SUFFIXES = (".tar", ".zip", ".parquet")

ITEMS = pa.schema(
    [("uri", pa.string()), ("source_version", pa.string()), ("_offset", pa.int64()), ("_size", pa.int64())]
)
"""An image to read. `_offset` is where an archive's member begins, or the number of a Parquet row's group."""

_Item = tuple[str, str | None, int | None, int | None]


class Index(NamedTuple):
    """The images inside one tar shard, zip archive or Parquet file. A name that a shard has twice is here twice."""

    items: pa.Table
    problem: Exception | None
    """Why the container could not be read whole. `items` then holds what was found."""

    def distinct_items(self) -> pa.Table:
        """As when a shard is unpacked, the last member of a name wins."""
        if len(self.items["uri"].unique()) == len(self.items):
            return self.items
        last = {uri: place for place, uri in enumerate(self.items["uri"].to_pylist())}
        return self.items.take(sorted(last.values()))


def is_container(path: str) -> bool:
    return files.suffix(path) in CONTAINER_SUFFIXES


def content_version(data: bytes) -> str:
    """Members go by content: many tars have no times, and repacking a shard must not make its photos look new."""
    return f"{len(data)}-{zlib.crc32(data):08x}"


def index_container(path: str, max_bytes: int) -> Index:
    rows: list[_Item] = []
    problem: Exception | None = None
    try:
        for row in _items(path, max_bytes):
            rows.append(row)
    except (OSError, DamagedFileError) as error:
        problem = error
    columns = list(zip(*rows, strict=True)) or [() for _ in ITEMS]
    return Index(pa.table(columns, schema=ITEMS), problem)


def _items(path: str, max_bytes: int) -> Iterator[_Item]:
    if files.suffix(path) == ".tar":
        return _tar_items(path, max_bytes)
    return _zip_items(path) if files.suffix(path) == ".zip" else _parquet_items(path)


def _zip_items(path: str) -> Iterator[_Item]:
    for member in zip_images(path):
        # The offset only sorts a list's members, and a damaged one may not fit its column.
        yield member_uri("zip", member.filename, path), zip_version(member), member.header_offset % 2**63, None


def _tar_items(path: str, max_bytes: int) -> Iterator[_Item]:
    for member in shard_members(path):
        if is_image_name(member.name):
            version = content_version(member.read()) if member.size <= max_bytes else str(member.size)
            yield member_uri("tar", member.name, path), version, member.offset, member.size


def _parquet_items(path: str) -> Iterator[_Item]:
    with open_parquet(path) as parquet:
        for cell in cells(parquet, path):
            uri = cell.uri(path)
            if uri.startswith("parquet://"):
                yield uri, content_version(cell.data or b""), cell.group, None
            else:  # A file of its own, whose version must not be cached in an index
                yield uri, None, None, None
