"""An output's rows, matched with a user's own table as it is today."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import EMBEDDING, confidence_column, further_columns, model_column_names
from ray_caption.artifacts.corrections import PERSON, is_by_person
from ray_caption.errors import InputError
from ray_caption.exports.cells import float_cells, joined_items
from ray_caption.exports.selection import keyword_columns
from ray_caption.exports.tables import rounded_scores
from ray_caption.progress import log, meter
from ray_caption.sources.folders import Skipped
from ray_caption.sources.listing import look_up
from ray_caption.sources.lists import LIST_SUFFIXES, column_names, read_entries, read_list
from ray_caption.sources.spelling import Respeller
from ray_caption.sources.uris import file_uri
from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage import files
from ray_caption.storage.engine import Engine, Stash, open_engine
from ray_caption.storage.lookup import lookup_of
from ray_caption.storage.threads import consumed_beside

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
_KEYS = pa.schema({"uri": pa.string()})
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
    usual: int
    """How many of ours come before the fields of a reply."""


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
    return JoinedColumns(pa.schema([*own, *added]), first.rows.column_names, ours, len(ours) - len(further))


def unjoined_columns(output: pa.Schema) -> set[str]:
    """Those that `join_captions` has no use for."""
    names = model_column_names(output)
    used = {"uri", "caption", "error", "error_kind", "model_id", *names.values()} - {names.get(EMBEDDING.name)}
    return set(output.names) - used


def join_captions(
    path: str, image_column: str | None, columns: JoinedColumns, parts: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """Every row of the table, in its order, with its caption or the reason for none."""
    own, added = pa.schema(list(columns.schema)[: len(columns.own_headings)]), list(columns.added)
    # A reply's fields pass through the join as JSON, since DuckDB has its own rules for the names in a struct.
    stored = pa.schema(
        [*_KEYS, *added[: columns.usual], *(each.with_type(pa.string()) for each in added[columns.usual :])]
    )
    matched, column = 0, ""
    with meter("Joining", None, "rows") as shown, open_engine() as engine:
        outcomes = (pa.table(_outcomes(part, stored), schema=stored) for part in parts)
        # DuckDB is shown none of the user's own columns, as it lacks some of Arrow's types.
        listed, keys = engine.new_stash(own), engine.new_stash(_KEYS)
        with (
            consumed_beside(outcomes, lambda tables: engine.stash(tables, stored)) as captions,
            listed.writing() as add_rows,
            keys.writing() as add_keys,
        ):
            for entries in read_entries(path, Skipped(), image_column):
                column = own.names[entries.column]
                add_rows(entries.rows.columns)
                add_keys([entries.uris])
        for rows, (uris, found) in zip(listed, _find(engine, keys, captions.result()), strict=True):
            matched += pc.sum(found["found"], min_count=0).as_py()
            no_row = pc.if_else(uris.is_null(), _NO_PHOTO, _NOT_CAPTIONED)
            errors = pc.if_else(found["found"], found["caption_error"], no_row)
            ours = [errors if each.name == "caption_error" else found[each.name] for each in added[: columns.usual]]
            ours += [_from_json(found[each.name], each.type) for each in added[columns.usual :]]
            yield pa.table([*rows.columns, *ours], schema=columns.schema)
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


def _outcomes(part: pa.Table, stored: pa.Schema) -> list[pa.Array]:
    errors = pc.binary_join_element_wise(part["error_kind"], part["error"], ": ")
    authors = pc.if_else(is_by_person(part), PERSON, part["model_id"])
    columns = [part["uri"], part["caption"], part[confidence_column(part.schema)], errors, authors]
    if names := keyword_columns(part.schema):
        words, scores = part[names[0]].combine_chunks(), rounded_scores(part[names[1]])
        if stored.field(len(columns)).type == pa.string():
            words, scores = _listed(words, lambda items: items), _listed(scores, float_cells)
        columns += [words, scores]
    for name in further_columns(part.schema).values():
        texts = [None if row is None else json.dumps(row) for row in part[name].to_pylist()]
        columns.append(pa.array(texts, pa.string()))
    return columns


def _listed(lists: pa.Array, as_text: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`_as_text` for a column of lists."""
    texts = joined_items(lists, lambda items: as_text(items).fill_null(""), "; ")
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _from_json(texts: pa.ChunkedArray, wanted: pa.DataType) -> pa.Array:
    rows = [text and json.loads(text) for text in texts.to_pylist()]
    return pa.array(map(_as_text, rows) if wanted == pa.string() else rows, wanted)


def _as_text(value: object) -> str | None:
    """A list is `dog; grass`, which a spreadsheet shows well and a shop's importer can split."""
    if isinstance(value, list):
        return "; ".join(_as_text(item) or "" for item in value) or None
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _find(engine: Engine, keys: Stash, captions: Stash) -> Iterator[tuple[pa.Array, pa.Table]]:
    """Each batch of `uri`s, with its captions. From the first path that the disk spells otherwise, it joins again."""
    respell = Respeller()

    def joined(keys: Stash) -> Iterator[tuple[pa.Array, pa.Table]]:
        return zip((each[0].combine_chunks() for each in keys), engine.first_matches(keys, captions), strict=True)

    def respelled(uris: pa.Array, found: pa.Table) -> pa.Array:
        unmatched = pc.and_not(pc.starts_with(uris, "/"), found["found"].combine_chunks()).fill_null(False)
        if not unmatched.true_count:
            return uris
        return pc.replace_with_mask(uris, unmatched, _as_spelled(uris.filter(unmatched).to_pylist(), respell))

    pairs = joined(keys)
    for uris, found in pairs:
        if not (spelled := respelled(uris, found)).equals(uris):
            rest = itertools.chain([spelled], itertools.starmap(respelled, pairs))
            yield from joined(engine.stash((pa.table({"uri": each}) for each in rest), _KEYS))
            return
        yield uris, found


def _as_spelled(uris: Sequence[str], respell: Respeller) -> pa.Array:
    """`caption` stored a local path as the disk spells it. In a store, that would take a request for each row."""
    local = [uri for uri in uris if uri.startswith("/")]
    spelled = {uri: file_uri(info.path) for uri, info in zip(local, look_up(local, respell), strict=True) if info}
    return pa.array([spelled.get(uri, uri) for uri in uris], pa.string())
