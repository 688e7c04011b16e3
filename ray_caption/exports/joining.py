"""An output's rows, matched with a user's own table as it is today."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import confidence_column, further_columns
from ray_caption.artifacts.corrections import PERSON, is_by_person
from ray_caption.errors import InputError
from ray_caption.exports.selection import keyword_columns
from ray_caption.exports.tables import rounded_scores
from ray_caption.progress import log, meter
from ray_caption.sources.folders import Skipped
from ray_caption.sources.listing import look_up
from ray_caption.sources.lists import LIST_SUFFIXES, Entries, column_names, read_entries, read_list
from ray_caption.sources.spelling import Respeller
from ray_caption.sources.uris import file_uri
from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage import files
from ray_caption.storage.lookup import Lookup, lookup_of

ADDED = pa.schema(
    {
        "caption": pa.string(),
        "caption_confidence": pa.float32(),
        "caption_error": pa.string(),
        "caption_model_id": pa.string(),
    }
)
_KEYWORDS = pa.schema({"caption_keywords": pa.list_(pa.string()), "caption_keyword_scores": pa.list_(pa.float64())})
"""They follow the others, if the output has keywords."""
_NO_PHOTO = "no_photo: This row names none."
_NOT_CAPTIONED = "not_captioned: The output has no row for it. Run caption on this table."


class JoinedColumns(NamedTuple):
    """The columns of a joined table: the user's own, and then ours."""

    schema: pa.Schema
    """Each has a name of its own, as Parquet and JSON need."""
    own_headings: list[str]
    """The user's header as it was written."""
    added: pa.Schema
    """Ours, without any `generated_` before their names."""


def joined_columns(path: str, image_column: str | None, output: pa.Schema, as_text: bool) -> JoinedColumns:
    """Ours get `generated_` before their names if the table has one of those names. CSV wants keywords `as_text`."""
    if not (files.stat(path) or files.is_folder(path)):
        raise InputError(f"{path} does not exist.")
    if files.is_folder(path) or files.suffix(path) not in LIST_SUFFIXES:
        raise InputError(f"{path} is not a table to join. Name a list of photos: .csv, .tsv, .txt, .jsonl or .parquet.")
    first = next(read_entries(path, image_column=image_column), None)
    if first is None:
        raise InputError(f"{path} has no rows.")
    # pandas gives the same names to columns that have none.
    names = [name or f"Unnamed: {place}" for place, name in enumerate(column_names(path, first.rows))]
    own = [column.with_name(name) for column, name in zip(first.rows.schema, names, strict=True)]
    keywords = [column.with_type(pa.string()) if as_text else column for column in _KEYWORDS]
    further = [
        pa.field(f"caption_{name}", output.field(stored).type) for name, stored in further_columns(output).items()
    ]
    if as_text:
        further = [each.with_type(pa.string()) if pa.types.is_nested(each.type) else each for each in further]
    ours = pa.schema([*ADDED, *(keywords if keyword_columns(output) else []), *further])
    prefix, taken = "", {column.name.lower() for column in own}
    while any(prefix + name.lower() in taken for name in ours.names):
        prefix += "generated_"
    added = [column.with_name(prefix + column.name) for column in ours]
    return JoinedColumns(pa.schema([*own, *added]), first.rows.column_names, ours)


def join_captions(
    path: str, image_column: str | None, columns: JoinedColumns, parts: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """Every row of the table, in its order, with its caption or the reason for none."""
    respell, matched, column = Respeller(), 0, ""
    # SQLite has no lists, so all but the first columns pass through it as JSON.
    as_json = [each.with_type(pa.string()) for each in list(columns.added)[len(ADDED) :]]
    stored = pa.schema([("uri", pa.string()), *ADDED, *as_json])
    with (
        meter("Joining", None, "rows") as shown,
        lookup_of((pa.table(_outcomes(part), stored.names) for part in parts), stored) as captions,
    ):
        for entries in read_entries(path, Skipped(), image_column):
            found, column = _find(captions, entries, respell), columns.schema.names[entries.column]
            matched += len(found) - found["uri"].null_count
            no_row = pc.if_else(entries.uris.is_null(), _NO_PHOTO, _NOT_CAPTIONED)
            errors = pc.if_else(found["uri"].is_null(), no_row, found["caption_error"])
            added = [errors if name == "caption_error" else found[name] for name in ADDED.names]
            added += [_from_json(found[each.name], each.type) for each in list(columns.added)[len(ADDED) :]]
            yield pa.table([*entries.rows.columns, *added], schema=columns.schema)
            shown.update(shown.done + len(found))
    if not matched:
        log.warning(
            "the column %s of %s names no photo of this output. If another column has the photos, name it in "
            "`image_column`. Relative paths start from the table's folder",
            column,
            path,
        )


def listed_rows(path: str, image_column: str | None, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The rows whose photos the table names, each with the signature that its URL has there."""
    respell = Respeller()
    entries = (
        pa.table({"uri": _as_spelled(each["uri"].to_pylist(), respell), SIGNED_URL: each[SIGNED_URL]})
        for each in read_list(path, image_column=image_column)
    )
    with lookup_of(entries, pa.schema({"uri": pa.string(), SIGNED_URL: pa.string()})) as listed:
        for part in parts:
            found = listed.find(part["uri"])
            yield part.append_column(SIGNED_URL, found[SIGNED_URL]).filter(found["uri"].is_valid())


def _outcomes(part: pa.Table) -> list[pa.Array]:
    errors = pc.binary_join_element_wise(part["error_kind"], part["error"], ": ")
    authors = pc.if_else(is_by_person(part), PERSON, part["model_id"])
    columns = [part["uri"], part["caption"], part[confidence_column(part.schema)], errors, authors]
    others = [part[name] for name in keyword_columns(part.schema)]
    others[1:] = map(rounded_scores, others[1:])
    for values in (*others, *(part[name] for name in further_columns(part.schema).values())):
        columns.append(pa.array([None if row is None else json.dumps(row) for row in values.to_pylist()], pa.string()))
    return columns


def _from_json(texts: pa.ChunkedArray, wanted: pa.DataType) -> pa.Array:
    rows = [text and json.loads(text) for text in texts.to_pylist()]
    return pa.array(map(_as_text, rows) if wanted == pa.string() else rows, wanted)


def _as_text(value: object) -> str | None:
    """A list is `dog; grass`, which a spreadsheet shows well and a shop's importer can split."""
    if isinstance(value, list):
        return "; ".join(_as_text(item) or "" for item in value) or None
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _find(captions: Lookup, entries: Entries, respell: Respeller) -> pa.Table:
    found = captions.find(entries.uris)
    unmatched = pc.and_(found["uri"].is_null(), entries.uris.is_valid()).combine_chunks()
    if not pc.any(unmatched).as_py():
        return found
    spelled = _as_spelled(entries.uris.filter(unmatched).to_pylist(), respell)
    return captions.find(pc.replace_with_mask(entries.uris, unmatched, spelled))


def _as_spelled(uris: Sequence[str], respell: Respeller) -> pa.Array:
    """`caption` stored a local path as the disk spells it. In a store, that would take a request for each row."""
    local = [uri for uri in uris if uri.startswith("/")]
    spelled = {uri: file_uri(info.path) for uri, info in zip(local, look_up(local, respell), strict=True) if info}
    return pa.array([spelled.get(uri, uri) for uri in uris], pa.string())
