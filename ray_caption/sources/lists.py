"""Lists of images in text, CSV, JSON Lines or Parquet files. Their other columns ride along to the output."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.folders import Skipped
from ray_caption.sources.list_formats import TEXT_LIST_SUFFIXES, is_text_table, read_rows
from ray_caption.sources.photo_columns import MAY_BE_SEVERAL, find_photo_column, photos_in
from ray_caption.sources.plain_entries import plain_uris
from ray_caption.sources.token_names import TokenNames
from ray_caption.sources.uris import file_uri, is_url, member_uri, parse_uri
from ray_caption.sources.urls import SIGNED_URL, url_uri, with_scheme
from ray_caption.storage import files

LIST_SUFFIXES = (*TEXT_LIST_SUFFIXES, ".gz", ".parquet")


class Entries(NamedTuple):
    """Some rows of a list, as they stand."""

    rows: pa.Table
    """Under the names as they are written, which may be blank or have spaces around them."""
    column: int
    """The one that names the images."""
    uris: pa.Array
    """Null for a row without a path. Relative paths have been taken from the list's own folder."""
    signed_urls: pa.Array
    """A URL as it is listed, where that differs from its `uri`."""


def extra_columns(path: str, image_column: str | None = None) -> pa.Schema:
    """The columns besides the images' addresses."""
    first = next(read_list(path, image_column=image_column), None)
    return pa.schema([] if first is None else [each for each in first.schema if each.name not in ("uri", SIGNED_URL)])


def read_list(path: str, skipped: Skipped | None = None, image_column: str | None = None) -> Iterator[pa.Table]:
    """Batches of the rows that name an image, with the column `uri` in place of the one that does, and SIGNED_URL.

    A row that names several photos comes once for each.
    Only a caller that counts what is `skipped` gets warnings, so that a first look at the columns repeats none.
    """
    for rows, column, uris, signed_urls in _entries(path, skipped, image_column, every_photo=True):
        if skipped:
            skipped.add("without a path", f"a row of {path}", uris.null_count)
        others = {name: cells for place, name, cells in _named_columns(path, rows) if place != column}
        if SIGNED_URL in others:
            raise InputError(f"{path} has a column named {SIGNED_URL}, which the job needs itself. Rename it.")
        yield pa.table({**others, "uri": uris, SIGNED_URL: signed_urls}).filter(uris.is_valid())


def _named_columns(path: str, rows: pa.Table) -> Iterator[tuple[int, str, pa.ChunkedArray]]:
    """The columns that have a name, each with its place."""
    # A header such as `path, note` shows that a space follows each separator, and is no part of the cell.
    is_spaced = is_text_table(path) and all(name.startswith(" ") for name in rows.column_names[1:] if name)
    for place, (name, cells) in enumerate(zip(column_names(path, rows), rows.columns, strict=True)):
        if name:
            yield place, name, pc.utf8_ltrim(cells, " ") if is_spaced and place else cells


def column_names(path: str, rows: pa.Table) -> list[str]:
    """Spaces around a name in a text file are no part of it."""
    return [name.strip() if is_text_table(path) else name for name in rows.column_names]


def read_entries(path: str, skipped: Skipped | None = None, image_column: str | None = None) -> Iterator[Entries]:
    """Every row and column of a list, once. A row that names several photos stands for the first."""
    return _entries(path, skipped, image_column, every_photo=False)


def _entries(path: str, skipped: Skipped | None, image_column: str | None, every_photo: bool) -> Iterator[Entries]:
    tokens = TokenNames(lambda: (each.signed_urls for each in _spelled_entries(path, None, image_column, True)))
    for each in _spelled_entries(path, skipped, image_column, every_photo):
        yield each._replace(uris=tokens.told_apart(each.uris, each.signed_urls))


def _spelled_entries(
    path: str, skipped: Skipped | None, image_column: str | None, every_photo: bool
) -> Iterator[Entries]:
    spell, column, may_warn = _speller(files.parent(path)), None, skipped is not None
    try:
        for batch in read_rows(path, skipped, image_column):
            column = find_photo_column(path, batch, image_column) if column is None else column
            cells, uris = batch[column], pa.nulls(len(batch), pa.string())
            if not pa.types.is_nested(cells.type):
                cells = cells.cast(pa.string()).combine_chunks()
                uris = plain_uris(cells, spell)
                cells = cells.filter(uris.is_null())
            entries, further = _split_cells(cells, spell)
            if further and every_photo:
                repeats, places = np.ones(len(batch), np.int64), pc.indices_nonzero(uris.is_null()).to_numpy()
                repeats[places[list(further)]] += list(map(len, further.values()))
                rows = np.repeat(np.arange(len(batch)), repeats)
                batch, uris = batch.take(rows), uris.take(rows)
                entries = [each for row, first in enumerate(entries) for each in (first, *further.get(row, ()))]
            elif further and may_warn:
                may_warn = False
                log.warning("some rows of %s name several photos, and each stands for its first", path)
            yield Entries(batch, column, *_filled_in(uris, entries, spell))
    except InputError as error:
        raise InputError(str(error) if path in str(error) else f"{path}: {error}") from None
    except ValueError as error:  # Such as a byte of another encoding, or a null in a path
        raise InputError(f"{path} cannot be read as a list ({error}). Save it as UTF-8 text.") from None


def _filled_in(uris: pa.Array, entries: list[str], spell: Callable[[str], str | None]) -> tuple[pa.Array, pa.Array]:
    """There is an entry for each null among the `uris`. Returns all the `uri`s, and the signed URLs."""
    no_urls = pa.nulls(len(uris), pa.string())
    if not entries:
        return uris, no_urls
    entries = list(map(with_scheme, entries))
    spelled = list(map(spell, entries))
    signed = [entry if entry != uri and is_url(entry) else None for entry, uri in zip(entries, spelled, strict=True)]
    return (
        pc.replace_with_mask(uris, uris.is_null(), pa.array(spelled, pa.string())),
        pc.replace_with_mask(no_urls, uris.is_null(), pa.array(signed, pa.string())),
    )


def _split_cells(cells: pa.Array, spell: Callable[[str], str | None]) -> tuple[list[str], dict[int, list[str]]]:
    """Each cell's first photo, and by row any further ones."""
    values = cells.to_pylist()
    if pa.types.is_nested(cells.type):
        entries, doubtful = [""] * len(values), list(range(len(values)))
    else:
        matches = pc.match_substring_regex(cells, MAY_BE_SEVERAL)
        entries, doubtful = list(map(_trimmed, values)), pc.indices_nonzero(matches).to_pylist()
    further = {}
    for row in doubtful:
        entry = entries[row]
        is_local = entry and "://" not in entry
        if is_local and os.path.isfile(spell(entry) or ""):  # A file may really be called `a.jpg, b.jpg`.
            continue
        entries[row], *rest = photos_in(entry or values[row]) or [""]
        if rest:
            further[row] = rest
    return entries, further


def _trimmed(entry: str | None) -> str:
    entry = (entry or "").strip()
    is_quoted = len(entry) > 1 and entry[0] == entry[-1] == '"'  # As Windows copies a path
    return entry[1:-1] if is_quoted else entry


def _speller(base: str) -> Callable[[str], str | None]:
    resolve_file = files.resolver()

    def absolute(path: str) -> str:
        if path.startswith("/") or files.is_remote(path):
            return path
        files.refuse_other_schemes(path)
        if files.is_remote(base):
            return files.normalise(files.join(base, path))
        return files.join(base, os.path.expanduser(path))

    def spell(entry: str) -> str | None:
        if not entry:
            return None
        if entry[0] == "/":
            return file_uri(resolve_file(entry))
        address = parse_uri(entry)
        if address.kind == "url":
            return url_uri(entry)
        path = resolve_file(absolute(address.path))
        return file_uri(path) if address.kind == "file" else member_uri(address.kind, address.member, path)

    return spell
