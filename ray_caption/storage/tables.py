"""Parquet files, and folders of parts with one row an image."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ray_caption.errors import DamagedFileError
from ray_caption.storage import files
from ray_caption.storage.documents import check_version
from ray_caption.storage.filesystem import FileTooLargeError

_VERSION_KEY = b"ray_caption.format_version"
_FORMAT_VERSION = 2
_PART_NAME = re.compile(r"part-\d{6}-\d{8}T\d{6}Z-\d{6}\.parquet")
_SEAL = re.compile(rb"bytes=(\d{12}) crc32=([0-9a-f]{8})")
_BLANK_SEAL = b"bytes=000000000000 crc32=00000000"
_MAX_SEALED_BYTES = 32 * 2**20
_SELDOM_REPEATED = ("uri", "caption", "source_version")
_Read = TypeVar("_Read")

STAMP, CHECKSUM = "_stamp", "_checksum"
"""Columns that travel with a row, and go into its note: a local photo's `FileInfo.stamp` and checksum."""


class ErrorKind(StrEnum):
    MISSING = "missing"
    DENIED = "denied"
    UNREACHABLE = "unreachable"
    HOST_FAILED = "host_failed"
    PRIVATE_URL = "private_url"
    TOO_LARGE = "too_large"
    CORRUPT = "corrupt"
    DECODER_CRASHED = "decoder_crashed"
    DECODER_TIMEOUT = "decoder_timeout"
    OUT_OF_MEMORY = "out_of_memory"
    NOT_FINITE = "not_finite"
    REFUSED = "refused"
    NO_CAPTION = "no_caption"


TRANSIENT_ERRORS = pa.array(
    [
        kind.value
        for kind in (ErrorKind.UNREACHABLE, ErrorKind.HOST_FAILED, ErrorKind.PRIVATE_URL, ErrorKind.OUT_OF_MEMORY)
    ]
)
"""They say nothing about the image, so the next run tries it again."""


def _texts(*names: str) -> list[pa.Field]:
    return [pa.field(name, pa.string()) for name in names]


_WORDS = pa.list_(pa.string())
_OUTCOME = _texts("error", "error_kind", "source_version")

CORPUS = pa.schema([*_texts("image_id", "uri", "split"), ("captions", _WORDS)])
FEATURES = pa.schema(
    [
        *_texts("uri"),
        ("grid", pa.binary()),
        ("shape", pa.list_(pa.int32())),
        ("pooled", pa.binary()),
        *_OUTCOME,
        *_texts("run_id"),
    ]
)
TOPICS = pa.schema(
    [*_texts("uri"), ("topics", _WORDS), ("topic_scores", pa.list_(pa.float32())), *_OUTCOME, *_texts("run_id")]
)
CAPTIONS = pa.schema(
    [
        *_texts("uri", "caption"),
        ("score", pa.float32()),
        ("topics", _WORDS),
        ("alternatives", _WORDS),
        *_OUTCOME,
        *_texts("model_id", "run_id"),
    ]
)


def write_parquet(path: str, table: pa.Table, rows_per_group: int | None = None) -> None:
    write_parquet_pieces(path, table.schema, [table], rows_per_group)


def write_parquet_pieces(
    path: str, schema: pa.Schema, pieces: Iterable[pa.Table], rows_per_group: int | None = None
) -> None:
    files.write_bytes(path, parquet_bytes(schema, pieces, rows_per_group))


def parquet_bytes(schema: pa.Schema, pieces: Iterable[pa.Table], rows_per_group: int | None = None) -> bytes:
    """Each page gets Parquet's own checksum. That leaves out the headers, so a seal covers the whole file too."""
    sink = pa.BufferOutputStream()
    # Dictionaries and statistics only slow down a column of large, distinct values.
    small = [field.name for field in schema if field.type != pa.binary()]
    repeated = [name for name in small if name not in _SELDOM_REPEATED]
    repeated += [f"{field.name}.list.element" for field in schema if field.type == _WORDS]
    schema = schema.with_metadata({_VERSION_KEY: str(_FORMAT_VERSION)})
    with pq.ParquetWriter(
        sink, schema, compression="zstd", use_dictionary=repeated, write_statistics=small, write_page_checksum=True
    ) as writer:
        for piece in pieces:
            writer.write_table(piece, rows_per_group)
        writer.add_key_value_metadata({"ray_caption.seal": _BLANK_SEAL})
    data = sink.getvalue().to_pybytes()
    before, _, after = data.rpartition(_BLANK_SEAL)
    return b"".join([before, b"bytes=%012d crc32=%08x" % (len(data), zlib.crc32(data)), after])


def is_ours(path: str) -> bool:
    """Whether this package wrote the Parquet file."""
    with suppress(DamagedFileError):
        return _VERSION_KEY in (read_schema(path).metadata or {})
    return False


def _check_seal(path: str, data: bytes) -> None:
    """A file without a seal passes. So does one sealed at another length, which another tool has rewritten."""
    seal = _SEAL.match(data, max(0, data.rfind(b" crc32=") - len(b"bytes=000000000000")))
    if seal and int(seal[1]) == len(data):
        unsealed = data[: seal.start()] + _BLANK_SEAL + data[seal.end() :]
        if zlib.crc32(unsealed) != int(seal[2], 16):
            raise _damaged(path, "its checksum is wrong")


def _damaged(path: str, cause: object) -> DamagedFileError:
    is_part = _PART_NAME.fullmatch(files.name(path))
    way_on = " Delete it, and the stage that wrote it will redo only its rows." if is_part else ""
    return DamagedFileError(
        f"{path} is not a readable Parquet file: {' '.join(str(cause).split()).rstrip('.')}.{way_on}"
    )


@contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    """For reading parts of a large file. Each page is checked as it is read."""
    with files.open_read(path) as file, _parse(path, file) as parquet:
        yield parquet


@contextmanager
def _parse(path: str, file: BinaryIO) -> Iterator[pq.ParquetFile]:
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        version = (parquet.schema_arrow.metadata or {}).get(_VERSION_KEY)
        if version:
            check_version(path, int(version) if version.isdigit() else None, _FORMAT_VERSION)
        yield parquet
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise _damaged(path, error) from None
    except OSError as error:
        if type(error) is not OSError or error.errno:  # Arrow reports bad bytes with a bare OSError.
            raise
        raise _damaged(path, error) from None


def read_parquet(path: str, columns: Sequence[str] | None = None) -> pa.Table:
    """A file of ours. A small one is checked whole, whichever columns are asked for."""

    def read(parquet: pq.ParquetFile) -> pa.Table:
        return parquet.read(columns, use_threads=False).replace_schema_metadata(None)

    try:
        data, _ = files.read(path, _MAX_SEALED_BYTES)
    except FileTooLargeError:
        return _read_steadily(path, read)
    _check_seal(path, data)
    with _parse(path, io.BytesIO(data)) as parquet:
        return read(parquet)


def read_schema(path: str) -> pa.Schema:
    return _read_steadily(path, lambda parquet: parquet.schema_arrow)


def _read_steadily(path: str, read: Callable[[pq.ParquetFile], _Read]) -> _Read:
    for _ in range(5):
        # A running job may replace a part on S3 between two of our requests.
        with suppress(FileExistsError), open_parquet(path) as parquet:
            return read(parquet)
    raise ConnectionError(f"{path} keeps changing while it is read")


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The schema's columns, in its order and types; those that the table lacks are null."""
    present = set(table.column_names)
    columns = [table[f.name].cast(f.type) if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def rows_where(table: pa.Table, wanted: NDArray[np.bool_]) -> pa.Table:
    """Like `filter`, which copies every column even when it keeps all rows."""
    return table if wanted.all() else table.filter(wanted)


def list_column(values: pa.Array, length: int) -> pa.Array:
    """Cut flat values into lists of one length."""
    return pa.FixedSizeListArray.from_arrays(values, length).cast(pa.list_(values.type))


@dataclass(frozen=True)
class PartTable:
    """A folder of Parquet parts in which no `uri` occurs twice. Files with other names are never touched."""

    folder: str
    schema: pa.Schema
    rows_per_part: int = 10_000
    rows_per_group: int | None = None
    max_small_parts: int | None = None
    """Once so many parts are not full, new rows are added to one of those."""

    def parts(self) -> list[str]:
        return [files.join(self.folder, name) for name in files.list_names(self.folder) if _PART_NAME.fullmatch(name)]

    def part_path(self, run_id: str, number: int) -> str:
        return files.join(self.folder, f"part-{run_id}-{number:06d}.parquet")

    def read(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        return (self.read_part(part, columns) for part in self.parts())

    def read_part(self, part: str, columns: Sequence[str] | None = None) -> pa.Table:
        """A column that an older part lacks is null."""
        schema = self.schema if columns is None else pa.schema(map(self.schema.field, columns))
        return conform(read_parquet(part, schema.names), schema)

    def write_part(self, path: str, rows: pa.Table) -> None:
        write_parquet(path, conform(rows, self.schema), self.rows_per_group)
