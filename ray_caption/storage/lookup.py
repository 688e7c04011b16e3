"""Looking rows up by their `uri`, without holding them in memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import pyarrow as pa

_CACHE_KIB = 256 * 1024


class Lookup:
    """A temporary SQLite table. Its columns are numbered, so no name or value of a user's is ever part of a query."""

    def __init__(self, database: sqlite3.Connection, schema: pa.Schema) -> None:
        self._database, self._schema = database, schema

    def find(self, uris: pa.Array) -> pa.Table:
        """A row for each `uri`, all null for one that is not there."""
        query = """SELECT rows.* FROM json_each(?) AS wanted
            LEFT JOIN rows ON rows.rowid = (SELECT rowid FROM rows WHERE c0 = wanted.value) ORDER BY wanted.key"""
        rows = self._database.execute(query, [json.dumps(uris.to_pylist())]).fetchall()
        return pa.table(list(zip(*rows, strict=True)), schema=self._schema) if rows else self._schema.empty_table()


@contextmanager
def lookup_of(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[Lookup]:
    """Of these columns, the first of which is `uri`."""
    # SQLite keeps a database without a name in the temporary folder, and it is gone even after a kill.
    with closing(sqlite3.connect("")) as database:
        database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        database.execute(f"CREATE TABLE rows ({', '.join(f'c{place}' for place in range(len(schema)))})")
        for table in tables:
            rows = zip(*(table[name].to_pylist() for name in schema.names), strict=True)
            database.executemany(f"INSERT INTO rows VALUES ({', '.join('?' * len(schema))})", rows)
        database.execute("CREATE INDEX by_uri ON rows (c0)")
        yield Lookup(database, schema)
