"""The index's database: each row's caption and keywords in SQLite's full-text search, and what it was made from."""

import json
import re
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.corrections import is_by_person
from ray_caption.exports.selection import SURE_KEYWORD, keyword_columns

ROW_BITS = 32
"""A row's id is its part's number, followed by so many bits for its place in the part."""
_FILLER = re.compile(r"an?|the|of|in|on|at|to|for|by|with|and|or|is|are|some|(photo|picture|image)s?")
_TABLES = """
CREATE TABLE IF NOT EXISTS parts (number INTEGER PRIMARY KEY, name TEXT UNIQUE, rows INTEGER, vectors INTEGER);
CREATE TABLE IF NOT EXISTS corrections (uri TEXT PRIMARY KEY, time INTEGER);
CREATE TABLE IF NOT EXISTS uncaptioned (uri TEXT, part INTEGER);
CREATE VIRTUAL TABLE IF NOT EXISTS rows USING fts5(
    uri UNINDEXED, by_model, by_person, keywords, tokenize = 'porter unicode61 remove_diacritics 2'
);
"""


class IndexedPart(NamedTuple):
    number: int
    name: str
    """A hash of all that its entries were made from."""
    rows: int
    vectors: int
    """So many of its first rows have a vector."""


class Texts:
    """Each change is one transaction, so a killed process leaves whole parts."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.executescript(_TABLES)

    def parts(self) -> list[IndexedPart]:
        return list(map(IndexedPart._make, self._database.execute("SELECT * FROM parts ORDER BY number")))

    def add_part(self, name: str, rows: pa.Table, vectors: int, uncaptioned: list[str]) -> None:
        captions, by_person = rows["caption"], is_by_person(rows)
        columns = [rows["uri"], pc.if_else(by_person, None, captions), pc.if_else(by_person, captions, None)]
        with self._database as database:
            added = database.execute("INSERT INTO parts VALUES (NULL, ?, ?, ?)", [name, len(rows), vectors])
            first = (added.lastrowid or 0) << ROW_BITS
            database.executemany(
                "INSERT INTO uncaptioned VALUES (?, ?)", ((uri, added.lastrowid) for uri in uncaptioned)
            )
            database.executemany(
                "INSERT INTO rows (rowid, uri, by_model, by_person, keywords) VALUES (?, ?, ?, ?, ?)",
                zip(
                    range(first, first + len(rows)),
                    *(each.to_pylist() for each in columns),
                    _keywords(rows),
                    strict=True,
                ),
            )

    def drop_parts(self, numbers: Iterable[int]) -> None:
        with self._database as database:
            for number in numbers:
                database.execute("DELETE FROM parts WHERE number = ?", [number])
                database.execute("DELETE FROM uncaptioned WHERE part = ?", [number])
                ids = [number << ROW_BITS, (number + 1) << ROW_BITS]
                database.execute("DELETE FROM rows WHERE rowid >= ? AND rowid < ?", ids)

    def drop_corrected_parts(self, times: Mapping[str, int]) -> None:
        """A correction shows before any part holds it. `times` has each one's, by its `uri`."""
        changed = {uri for uri, _ in set(self._database.execute("SELECT * FROM corrections")) ^ times.items()}
        if changed:
            every = f"SELECT uri, rowid >> {ROW_BITS} AS part FROM rows UNION ALL SELECT uri, part FROM uncaptioned"
            query = f"SELECT DISTINCT part FROM ({every}) WHERE uri IN (SELECT value FROM json_each(?))"
            self.drop_parts([number for (number,) in self._database.execute(query, [json.dumps(list(changed))])])
            with self._database as database:
                database.execute("DELETE FROM corrections")
                database.executemany("INSERT INTO corrections VALUES (?, ?)", times.items())

    def uris(self) -> pa.Array:
        """Of all rows: first those with a vector, in the order of their vectors."""
        with_vectors, others = [], []
        for part in self.parts():
            query, first = "SELECT uri FROM rows WHERE rowid >= ? AND rowid < ?", part.number << ROW_BITS
            uris = pa.array(
                [uri for (uri,) in self._database.execute(query, [first, first + part.rows])], pa.large_string()
            )
            with_vectors.append(uris[: part.vectors])
            others.append(uris[part.vectors :])
        return pa.chunked_array(with_vectors + others, pa.large_string()).combine_chunks()

    def uri_and_caption(self, row: int) -> tuple[str, str]:
        query = "SELECT uri, coalesce(by_person, by_model) FROM rows WHERE rowid = ?"
        return self._database.execute(query, [row]).fetchone()

    def ranked(self, text: str, count: int) -> list[tuple[int, float]]:
        """The best rows that have any of the words, with their BM25 scores."""
        query = "SELECT rowid, -rank FROM rows WHERE rows MATCH ? ORDER BY rank LIMIT ?"
        return self._database.execute(query, [" OR ".join(_terms(text)), count]).fetchall()

    def with_all_words(self, text: str, most: int, by_person: bool = False) -> list[int]:
        """The first rows that have them, in no useful order."""
        terms = f"{'by_person: ' if by_person else ''}({' AND '.join(_terms(text))})"
        query = "SELECT rowid FROM rows WHERE rows MATCH ? LIMIT ?"
        return [row for (row,) in self._database.execute(query, [terms, most])]


def _terms(text: str) -> list[str]:
    """Quoted, so that none is taken for an operator."""
    words = [word for word in text.lower().split() if any(map(str.isalnum, word))]
    telling = [word for word in words if not _FILLER.fullmatch(word)] or words or [""]
    return ['"' + word.replace('"', '""') + '"' for word in telling]


def _keywords(rows: pa.Table) -> list[str | None]:
    """Each row's likely keywords, as one text."""
    if not keyword_columns(rows.schema):
        return [None] * len(rows)
    words, scores = (rows[name].combine_chunks() for name in keyword_columns(rows.schema))
    owners = pc.list_parent_indices(words).to_numpy()
    has_score = pc.list_value_length(scores).fill_null(0).to_numpy()[owners] > 0
    is_sure = ~has_score  # Those of a prompted model have none.
    is_sure[has_score] = scores.flatten().to_numpy() >= SURE_KEYWORD
    counts = np.bincount(owners[is_sure], minlength=len(rows))
    kept = pa.ListArray.from_arrays(np.concatenate([[0], counts.cumsum()]), words.flatten().filter(is_sure))
    return pc.binary_join(kept, ", ").to_pylist()
