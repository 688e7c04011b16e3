"""Indexes of the images inside other files: tar shards, and Parquet with a column of images."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.parquet_images import cells
from ray_caption.sources.containers.shards import sample_key, shard_members
from ray_caption.sources.containers.zips import zip_members
from ray_caption.sources.folders import Skipped, junk_folder, may_be_image
from ray_caption.sources.uris import member_uri
from ray_caption.storage import files
from ray_caption.storage.tables import conform, open_parquet

CONTAINER_SUFFIXES = (".tar", ".zip", ".parquet")

ITEMS = pa.schema(
    [("uri", pa.string()), ("source_version", pa.string()), ("_offset", pa.int64()), ("_size", pa.int64())]
)
"""An image to read. `_offset` is where an archive's member begins, or the number of a Parquet row's group."""

_REASON = pa.field("_skipped", pa.string())
_Item = tuple[str, str | None, int | None, int | None]


class Index(NamedTuple):
    """The images inside one tar shard, zip archive or Parquet file. A name that a shard has twice is here twice."""

    items: pa.Table
    problem: Exception | None
    """Why the container could not be read whole. `items` then holds what was found."""
    skipped: Skipped
    """The members that are not images."""

    def to_table(self) -> pa.Table:
        """For storing. After the items comes a row for each reason to skip, with an example and the count."""
        rows = [
            {"uri": self.skipped.examples[reason], "_size": count, _REASON.name: reason}
            for reason, count in self.skipped.counts.items()
        ]
        schema = ITEMS.append(_REASON)
        return pa.concat_tables([conform(self.items, schema), pa.Table.from_pylist(rows, schema)])

    @classmethod
    def from_table(cls, table: pa.Table) -> "Index":
        skipped, reasons = Skipped(), table[_REASON.name]
        for row in table.filter(reasons.is_valid()).to_pylist():
            skipped.add(row[_REASON.name], row["uri"], row["_size"])
        return cls(table.filter(reasons.is_null()).select(ITEMS.names), None, skipped)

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
    skipped = Skipped()
    try:
        for row in _items(path, max_bytes, skipped):
            rows.append(row)
    except (OSError, DamagedFileError) as error:
        problem = error
    columns = list(zip(*rows, strict=True)) or [() for _ in ITEMS]
    return Index(pa.table(columns, schema=ITEMS), problem, skipped)


def _items(path: str, max_bytes: int, skipped: Skipped) -> Iterator[_Item]:
    if files.suffix(path) == ".tar":
        return _tar_items(path, max_bytes, skipped)
    return _zip_items(path, skipped) if files.suffix(path) == ".zip" else _parquet_items(path)


def _reason_to_skip(name: str) -> str:
    return files.suffix(name).encode(errors="backslashreplace").decode() or "without a suffix"


def _zip_items(path: str, skipped: Skipped) -> Iterator[_Item]:
    """As in a folder, each file is tried or counted."""
    for member in zip_members(path):
        uri, junk = member_uri("zip", member.name, path), junk_folder(member.name, "")
        if junk or not may_be_image(member.name):
            skipped.add(f"in {junk}" if junk else _reason_to_skip(member.name), uri)
        else:  # The offset only sorts a list's members, and a damaged one may not fit its column.
            yield uri, member.version, member.offset % 2**63, None


def _tar_items(path: str, max_bytes: int, skipped: Skipped) -> Iterator[_Item]:
    """A file that goes with an image, as `1.json` does with `1.jpg`, is part of its sample and is not counted."""
    samples, others = set(), []
    for member in shard_members(path):
        if may_be_image(member.name):
            samples.add(sample_key(member.name))
            version = content_version(member.read()) if member.size <= max_bytes else str(member.size)
            yield member_uri("tar", member.name, path), version, member.offset, member.size
        else:
            others.append(member.name)
    for name in others:
        if sample_key(name) not in samples:
            skipped.add(_reason_to_skip(name), member_uri("tar", name, path))


def _parquet_items(path: str) -> Iterator[_Item]:
    with open_parquet(path) as parquet:
        for cell in cells(parquet, path):
            uri = cell.uri(path)
            if uri.startswith("parquet://"):
                yield uri, content_version(cell.data or b""), cell.group, None
            else:  # A file of its own, whose version must not be cached in an index
                yield uri, None, None, None
