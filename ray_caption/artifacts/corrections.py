"""How people's corrections show in an output's rows.

The journal is their record. `CaptionTable` lays them over each part that it reads or writes, so a job cannot overwrite
one, and an export has one that no part holds yet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.journal import Entry
from ray_caption.artifacts.provenance import read_notes
from ray_caption.storage.tables import CHECKSUM, PartTable, conform

MODEL, PERSON = "model", "person"
DECLARED_AS = b"ray_caption.column"
"""In a field's metadata, it has the name that a model column was declared with. A list's column has none."""

# They are declared with a `_` before their names, so that a model's own column `origin` is another one.
ORIGIN = pa.field("_origin", pa.string())
MODEL_CAPTION = pa.field("_model_caption", pa.string())
MODEL_CONFIDENCE = pa.field("_model_confidence", pa.float32())
PHOTO_CHANGED = pa.field("_photo_changed", pa.bool_())
CORRECTION_COLUMNS = (ORIGIN, MODEL_CAPTION, MODEL_CONFIDENCE, PHOTO_CHANGED)
_AFFECTED = ("confidence", *(column.name for column in CORRECTION_COLUMNS))


def model_column_names(schema: pa.Schema) -> dict[str, str]:
    """The output's name for each model column, by the name that it was declared with."""
    return {each.metadata[DECLARED_AS].decode(): each.name for each in schema if DECLARED_AS in (each.metadata or {})}


def is_by_person(rows: pa.Table) -> np.ndarray:
    """For rows of an output. Without the column `origin`, none is."""
    origin = model_column_names(rows.schema).get(ORIGIN.name)
    return pc.equal(rows[origin], PERSON).fill_null(False).to_numpy() if origin else np.zeros(len(rows), np.bool_)


def as_the_model_wrote(rows: pa.Table, declared: str) -> pa.ChunkedArray:
    """The rows' `caption` or `confidence`, from before any correction."""
    names = model_column_names(rows.schema)
    shown, kept = rows[names.get(declared, declared)], names.get(f"_model_{declared}")
    return pc.if_else(is_by_person(rows), rows[kept], shown) if kept else shown


@dataclass(frozen=True)
class CaptionTable(PartTable):
    """An output's rows, with people's captions in place of the model's."""

    corrections: Mapping[str, Entry] = field(default_factory=dict, repr=False)
    """By `uri`. They take effect once the schema has the CORRECTION_COLUMNS."""

    def read_part(self, part: str, columns: Sequence[str] | None = None) -> pa.Table:
        wanted = self.schema.names if columns is None else list(columns)
        if set(wanted).isdisjoint(self.affected_columns):
            return self.read_stored(part, wanted)
        rows = self.read_stored(part, list(dict.fromkeys([*wanted, "uri", "source_version", *self.affected_columns])))
        return self.corrected(part, rows).select(wanted)

    def read_stored(self, part: str, columns: Sequence[str]) -> pa.Table:
        """As the file has them, perhaps without the latest corrections."""
        return super().read_part(part, columns)

    def write_part(self, path: str, rows: pa.Table) -> None:
        super().write_part(path, self.corrected(path, conform(rows, self.schema)))

    def corrected_since(self, first_run: str) -> list[str]:
        """The `uri`s whose captions were corrected, or undone, once the run before this one had begun."""
        before = int(first_run[:6] or 0) - 1
        return [uri for uri, entry in self.corrections.items() if int((entry.after_run or "0")[:6]) >= before]

    @cached_property
    def affected_columns(self) -> list[str]:
        names = model_column_names(self.schema)
        return ["caption", *(names[name] for name in _AFFECTED if name in names)]

    def corrected(self, part: str, rows: pa.Table) -> pa.Table:
        """Doing it twice changes nothing. A row that the journal does not mention stays as it is."""
        names = model_column_names(self.schema)
        if ORIGIN.name in names:
            rows = _with(rows, names[ORIGIN.name], rows[names[ORIGIN.name]].fill_null(MODEL))
        if MODEL_CAPTION.name not in names or not self.corrections:
            return rows
        is_mentioned = pa.array([uri in self.corrections for uri in rows["uri"].to_pylist()], pa.bool_())
        some = rows.filter(is_mentioned)
        if not len(some):
            return rows
        columns = [some["uri"], *(as_the_model_wrote(some, name) for name in ("caption", "confidence"))]
        columns += [some["source_version"], read_notes(part, some["uri"])[CHECKSUM]]
        cells = [
            _cells(self.corrections[uri], *row) for uri, *row in zip(*(c.to_pylist() for c in columns), strict=True)
        ]
        for name, values in zip(self.affected_columns, zip(*cells, strict=True), strict=True):
            old = rows[name].combine_chunks()
            rows = _with(rows, name, pc.replace_with_mask(old, is_mentioned, pa.array(values, old.type)))
        return rows


def _cells(
    entry: Entry, caption: str | None, confidence: float | None, version: str | None, checksum: str | None
) -> tuple[Any, ...]:
    """A row's `affected_columns`, from the model's caption and confidence."""
    if entry.caption is None:
        return caption, confidence, MODEL, None, None, None
    then, now = (entry.checksum, checksum) if entry.checksum and checksum else (entry.source_version, version)
    return entry.caption, 1.0, PERSON, caption, confidence, bool(then and now and then != now)


def _with(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), rows.schema.field(name), values)
