"""Joins of tables that need not fit in memory, on DuckDB.

DuckDB sees only Arrow files of ours, whose columns are numbered. So no name, path or value of a user's is ever part
of a query, and an error in reading a user's file is raised by our own reader.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import duckdb
import numpy as np
import pyarrow as pa

from ray_caption.storage.threads import THREADS

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "preserve_insertion_order": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_ALLOWANCES = ((THREADS, 640), (1, 640), (1, 2560), (1, 10_240))
"""Threads, and the megabytes beyond which DuckDB spills to disk. However much it spills, each thread of its sort
holds many rows at once. So rows of several kilobytes need fewer threads, and then more memory."""
_BATCH_ROWS = 16_384


class Stash:
    """Tables in a temporary file. They can be read many times, and come back one for one."""

    def __init__(self, folder: str, schema: pa.Schema) -> None:
        handle, self._path = tempfile.mkstemp(dir=folder)
        os.close(handle)
        self.columns, self.sizes = schema, list[int]()
        self._stored = pa.schema([("n", pa.int64()), *((f"c{place}", kind) for place, kind in enumerate(schema.types))])

    @contextmanager
    def writing(self) -> Iterator[Callable[[Sequence[pa.Array]], None]]:
        """Gives a function that adds the columns of one table."""
        start = 0

        def add(columns: Sequence[pa.Array]) -> None:
            nonlocal start
            size = len(columns[0])
            writer.write_table(pa.table([np.arange(start, start + size), *columns], schema=self._stored))
            self.sizes.append(size)
            start += size

        with pa.OSFile(self._path, "wb") as file, pa.ipc.new_stream(file, self._stored) as writer:
            yield add

    def __iter__(self) -> Iterator[pa.Table]:
        with pa.OSFile(self._path) as file:
            for table in _cut(pa.ipc.open_stream(file), self.sizes, self._stored):
                yield pa.table(table.columns[1:], schema=self.columns)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.ipc.open_stream(pa.OSFile(self._path)).__arrow_c_stream__()


class Engine:
    """A DuckDB database without a file, and the folder for its stashes."""

    def __init__(self, folder: str, database: duckdb.DuckDBPyConnection) -> None:
        self._folder, self._database = folder, database

    def stash(self, tables: Iterable[pa.Table], schema: pa.Schema) -> Stash:
        stash = self.new_stash(schema)
        with stash.writing() as add:
            for table in tables:
                add(table.columns)
        return stash

    def new_stash(self, schema: pa.Schema) -> Stash:
        return Stash(self._folder, schema)

    def first_matches(self, keys: Stash, rows: Stash) -> Iterator[pa.Table]:
        """For each table of `keys`, in its order, the first of the `rows` that has each key. Both begin with the key.

        In the result, the column `found` takes the key's place. Where it is false, the others are null.
        Read it to its end before the next join.
        """
        schema = rows.columns.set(0, pa.field("found", pa.bool_()))
        batches = (pa.record_batch(columns, schema=schema) for columns in self._first_matches(keys, rows))
        return _cut(batches, keys.sizes, schema)

    def _first_matches(self, keys: Stash, rows: Stash) -> Iterator[list[pa.Array]]:
        values = "".join(f", r.c{place}" for place in range(1, len(rows.columns)))
        query = f"SELECT k.n, r.n IS NOT NULL{values} FROM k LEFT JOIN r ON k.c0 = r.c0 ORDER BY k.n, r.n"
        self._database.register("k", keys).register("r", rows)
        last = -1
        for threads, megabytes in _ALLOWANCES:
            self._database.execute(f"SET threads = {threads}; SET memory_limit = '{megabytes}MB'")
            try:
                for batch in filter(len, self._database.sql(query).to_arrow_reader(_BATCH_ROWS)):
                    # This passes over a key's further matches, and over what an earlier try has given.
                    numbers = np.maximum(batch[0].to_numpy(), last)
                    is_new, last = np.diff(numbers, prepend=last) > 0, numbers[-1]
                    yield (batch if is_new.all() else batch.filter(is_new)).columns[1:]
                return
            except (duckdb.IOException, duckdb.OutOfMemoryException, OSError) as error:
                cause = str(error).partition("\n")[0]
                if "Out of Memory" not in cause:
                    break
        raise OSError(f"The join failed in the temporary folder, which TMPDIR names: {cause}")


@contextmanager
def open_engine() -> Iterator[Engine]:
    with (
        tempfile.TemporaryDirectory(prefix="ray-caption-") as folder,
        closing(duckdb.connect(config=_SETTINGS | {"temp_directory": folder})) as database,
    ):
        database.execute("SET enable_external_access = false")
        yield Engine(folder, database)


def _cut(batches: Iterable[pa.RecordBatch], sizes: Iterable[int], schema: pa.Schema) -> Iterator[pa.Table]:
    """The same rows, in tables of these sizes."""
    coming, held = iter(batches), pa.Table.from_batches([], schema)
    for size in sizes:
        while len(held) < size:
            held = pa.Table.from_batches([*filter(len, held.to_batches()), next(coming)], schema)
        yield held.slice(0, size)
        held = held.slice(size)
