"""Lists of images in text, CSV or Parquet files. Their other columns ride along to the output."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote_plus

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.errors import InputError
from ray_caption.sources.folders import Skipped, may_be_image
from ray_caption.sources.text_tables import TextTable, open_table, plain_name
from ray_caption.sources.uris import file_uri, is_url, member_uri, parse_uri
from ray_caption.sources.urls import SIGNED_URL, url_uri
from ray_caption.storage import files
from ray_caption.storage.tables import open_parquet
from ray_caption.storage.text_files import open_lines

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".parquet")

URI_COLUMNS = ("uri", "s3uri", "imageuri", "path", "filepath", "imagepath", "filename", "file", "image", "url")
_PHOTO_URL_COLUMNS = ("imageurl", "imgurl", "photourl", "imagelink", "imagesrc")
_BATCH_ROWS = 16_384
_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_INVENTORY_ROW = re.compile(rf'"{_BUCKET.pattern}","[^"\s]+"(,"[^"]*")*\s*')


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


def extra_columns(path: str) -> pa.Schema:
    """The columns besides the images' addresses."""
    first = next(read_list(path), None)
    return pa.schema([] if first is None else [each for each in first.schema if each.name not in ("uri", SIGNED_URL)])


def read_list(path: str, skipped: Skipped | None = None) -> Iterator[pa.Table]:
    """Batches of the rows that name an image, with the column `uri` in place of the one that does, and SIGNED_URL.

    Only a caller that counts what is `skipped` gets warnings, so that a first look at the columns repeats none.
    """
    for rows, column, uris, signed_urls in read_entries(path, skipped):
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


def is_text_table(path: str) -> bool:
    return files.suffix(path) in (".csv", ".tsv")


def column_names(path: str, rows: pa.Table) -> list[str]:
    """Spaces around a name in a text file are no part of it."""
    return [name.strip() if is_text_table(path) else name for name in rows.column_names]


def read_entries(path: str, skipped: Skipped | None = None) -> Iterator[Entries]:
    """Every row and column of a list."""
    spell, suffix = _speller(files.parent(path)), files.suffix(path)
    if is_text_table(path):
        batches = _read_csv(path, skipped)
    else:
        batches = _read_parquet(path) if suffix == ".parquet" else _read_lines(path)
    column = None
    try:
        for batch in batches:
            column = _image_column(batch) if column is None else column
            entries = list(map(_trimmed, batch[column].to_pylist()))
            uris = list(map(spell, entries))
            # Most entries of a large list are local paths, which the first test rules out cheaply.
            signed = [
                entry if uri and uri[0] != "/" and entry != uri and is_url(entry) else None
                for entry, uri in zip(entries, uris, strict=True)
            ]
            yield Entries(batch, column, pa.array(uris, pa.string()), pa.array(signed, pa.string()))
    except InputError as error:
        raise InputError(str(error) if path in str(error) else f"{path}: {error}") from None
    except ValueError as error:  # Such as a byte of another encoding, or a null in a path
        raise InputError(f"{path} cannot be read as a list ({error}). Save it as UTF-8 text.") from None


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
        address = parse_uri(entry)
        if address.kind == "url":
            return url_uri(entry)
        path = resolve_file(absolute(address.path))
        return file_uri(path) if address.kind == "file" else member_uri(address.kind, address.member, path)

    return spell


def _image_column(first_rows: pa.Table) -> int:
    names = first_rows.column_names
    usual, photo_url = _uri_column(names) or 0, _uri_column(names, _PHOTO_URL_COLUMNS)
    if photo_url is None or "string" not in str(first_rows[photo_url].type) or plain_name(names[usual]) != "url":
        return usual
    # In a shop's catalogue, `url` is the product's page.
    return photo_url if any(is_url(_trimmed(cell)) for cell in first_rows[usual].to_pylist()) else usual


def _uri_column(names: Sequence[str], usual: Sequence[str] = (*URI_COLUMNS, *_PHOTO_URL_COLUMNS)) -> int | None:
    plain = list(map(plain_name, names))
    return next((plain.index(name) for name in usual if name in plain), None)


def _no_uri_column(path: str) -> InputError:
    return InputError(f"{path} has no column of images. Name one of its columns uri, path, file_name or url.")


def _check_names(path: str, names: Sequence[str]) -> None:
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise InputError(f"{path} has two columns named {repeated[0]}. Rename one.")


def _read_parquet(path: str) -> Iterator[pa.Table]:
    with open_parquet(path) as parquet:
        schema = parquet.schema_arrow
        column = _uri_column(schema.names)
        if column is None or "string" not in str(schema.types[column]):
            raise _no_uri_column(path)
        names = schema.names
        _check_names(path, names)
        for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
            table = pa.Table.from_arrays(batch.columns, names)
            yield table.select([name for name in names if not name.startswith("__index_level_")])


def _read_lines(path: str) -> Iterator[pa.Table]:
    with open_lines(path) as lines:
        while text := "".join(itertools.islice(lines, _BATCH_ROWS)):
            entries = filter(str.strip, text.replace("\r", "\n").split("\n"))
            yield pa.table({"uri": pa.array(entries, pa.string())})


def _read_csv(path: str, skipped: Skipped | None) -> Iterator[pa.Table]:
    with open_table(path) as table:
        header = table.find_header(lambda cells: _uri_column(cells) is not None)
        if header is None:
            headings, rows = ["uri"], _inventory_rows(table, skipped or Skipped())
        else:
            _check_names(path, header.names)
            numbered = table.rows(header, _uri_column(header.names) or 0, warn=skipped is not None)
            headings, rows = header.headings, (cells for _, cells in numbered)
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            # Every cell stays text: an id such as 007 must come out as it went in.
            yield pa.table([pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)], names=headings)


def _inventory_rows(table: TextTable, skipped: Skipped) -> Iterator[list[str]]:
    """S3 Inventory has no header. Each row begins with the bucket and the URL-encoded key, in quotes."""
    first_row = table.find_header(any)
    if first_row is None:
        return
    if not _INVENTORY_ROW.fullmatch(table.first_lines[first_row.lines.start]):
        raise _no_uri_column(table.path)
    header = first_row.as_first_row(["bucket", "key", *first_row.names[2:]])
    for _, (bucket, key, *_) in table.rows(header, image_column=1):
        if not (_BUCKET.fullmatch(bucket) and key):
            raise _no_uri_column(table.path)
        uri = f"s3://{bucket}/{unquote_plus(key)}"
        if may_be_image(uri) and not uri.endswith("/"):
            yield [uri]
        else:
            skipped.add(files.suffix(uri) or "without a suffix", uri)
