"""Tables on the driver's disk, whole or in hash buckets, so that a plan never has to hold all its images at once."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from ray_caption.storage.text_columns import text_hashes

BUCKETS = 64
_SPILL_ROWS = 65_536


def _uris(items: pa.Table) -> pa.Array:
    return items["uri"]


class Scratch:
    """A temporary folder of named tables."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def writer(self, name: str, schema: pa.Schema) -> pa.ipc.RecordBatchStreamWriter:
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        return pa.ipc.new_stream(os.path.join(self._folder, name), schema, options=options)

    def reader(self, name: str) -> pa.ipc.RecordBatchStreamReader:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(pa.OSFile(os.path.join(self._folder, name)), options=options)

    def spill(
        self, name: str, schema: pa.Schema, tables: Iterable[pa.Table], key: Callable[[pa.Table], pa.Array] = _uris
    ) -> None:
        """Write the rows into buckets. Rows with the same key get the same bucket, under any name."""
        with ExitStack() as stack:
            writers = [stack.enter_context(self.writer(f"{name}-{bucket}", schema)) for bucket in range(BUCKETS)]
            for table in rebatch(tables, _SPILL_ROWS):
                buckets = (text_hashes(key(table)) % BUCKETS).astype(np.uint8)
                ordered = table.take(np.argsort(buckets, kind="stable"))
                start = 0
                for writer, size in zip(writers, np.bincount(buckets, minlength=BUCKETS), strict=True):
                    if size:
                        writer.write_table(ordered.slice(start, size))
                    start += size

    def bucket(self, name: str, *numbers: int) -> pa.Table:
        """The rows of one bucket, or of several."""
        return pa.concat_tables(self.reader(f"{name}-{number}").read_all() for number in numbers).combine_chunks()


def bucket_groups(rows: int) -> list[range]:
    """The buckets to read together, if so many rows were spilled. Each step has a cost, however few its rows."""
    size = max(1, BUCKETS * _SPILL_ROWS // max(1, rows))
    return [range(start, min(start + size, BUCKETS)) for start in range(0, BUCKETS, size)]


def rebatch(tables: Iterable[pa.Table], rows_each: int) -> Iterator[pa.Table]:
    held: Sequence[pa.Table] = []
    for table in tables:
        joined = pa.concat_tables([*held, table])
        while len(joined) >= rows_each:
            yield joined.slice(0, rows_each).combine_chunks()
            joined = joined.slice(rows_each)
        held = [joined] if len(joined) else []
    yield from (table.combine_chunks() for table in held)
