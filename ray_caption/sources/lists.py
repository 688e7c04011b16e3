"""Lists of images in text, CSV or Parquet files. Their other columns ride along to the output."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TextIO
from urllib.parse import unquote_plus

import pyarrow as pa

from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.sources.folders import Skipped, may_be_image
from ray_caption.sources.uris import file_uri, is_image_name, is_url, member_uri, parse_uri
from ray_caption.sources.urls import SIGNED_URL, url_uri
from ray_caption.storage import files
from ray_caption.storage.csv_header import Header, find_header, plain_name
from ray_caption.storage.tables import open_parquet
from ray_caption.storage.text_files import open_text

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".parquet")

URI_COLUMNS = ("uri", "s3uri", "imageuri", "path", "filepath", "imagepath", "filename", "file", "image", "url")
_PHOTO_URL_COLUMNS = ("imageurl", "imgurl", "photourl", "imagelink", "imagesrc")
_BATCH_ROWS = 16_384
_INVENTORY_ROW = re.compile(r'"([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])","([^"\s]+)"(,"[^"]*")*\s*')


class Entries(NamedTuple):
    """Some rows of a list, as they stand."""

    rows: pa.Table
    column: str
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
        others = {name: rows[name] for name in rows.column_names if name not in (column, "")}
        if SIGNED_URL in others:
            raise InputError(f"{path} has a column named {SIGNED_URL}, which the job needs itself. Rename it.")
        yield pa.table({**others, "uri": uris, SIGNED_URL: signed_urls}).filter(uris.is_valid())


def read_entries(path: str, skipped: Skipped | None = None) -> Iterator[Entries]:
    """Every row and column of a list."""
    spell, suffix = _speller(files.parent(path)), files.suffix(path)
    if suffix in (".csv", ".tsv"):
        batches = _read_csv(path, skipped)
    else:
        batches = _read_parquet(path) if suffix == ".parquet" else _read_lines(path)
    column = ""
    try:
        for batch in batches:
            column = column or _image_column(batch)
            entries = list(map(_trimmed, batch[column].to_pylist()))
            uris = list(map(spell, entries))
            signed = [
                entry if entry != uri and is_url(entry) else None for entry, uri in zip(entries, uris, strict=True)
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


def _image_column(first_rows: pa.Table) -> str:
    names = first_rows.column_names
    usual, photo_url = names[_uri_column(names) or 0], _uri_column(names, _PHOTO_URL_COLUMNS)
    # In a shop's catalogue, `url` is the product's page.
    is_page = plain_name(usual) == "url" and any(is_url(cell or "") for cell in first_rows[usual].to_pylist())
    return (
        names[photo_url] if is_page and photo_url is not None and "string" in str(first_rows[photo_url].type) else usual
    )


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
    with open_text(path, newline=None) as text:
        while lines := list(itertools.islice(text, _BATCH_ROWS)):
            yield pa.table({"uri": pa.array(filter(str.strip, lines), pa.string())})


def _read_csv(path: str, skipped: Skipped | None) -> Iterator[pa.Table]:
    with open_text(path, newline="") as text:
        header = find_header(text, lambda cells: _uri_column(cells) is not None)
        if header is None:
            text.seek(0)
            names, rows = ["uri"], _inventory_rows(path, text, skipped or Skipped())
        else:
            _check_names(path, header.names)
            names, rows = header.names, _csv_rows(path, text, header, warn=skipped is not None)
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            # Every cell stays text: an id such as 007 must come out as it went in.
            columns = zip(names, zip(*batch, strict=True), strict=True)
            # pandas writes its index first and without a name. Other nameless columns come from stray separators.
            yield pa.table({name: cells for place, (name, cells) in enumerate(columns) if name or place == 0})


def _inventory_rows(path: str, text: TextIO, skipped: Skipped) -> Iterator[list[str]]:
    """S3 Inventory has no header. Each row has the bucket and the URL-encoded key, in quotes."""
    for line in filter(str.strip, text):
        row = _INVENTORY_ROW.fullmatch(line)
        if row is None:
            raise _no_uri_column(path)
        uri = f"s3://{row[1]}/{unquote_plus(row[2])}"
        if may_be_image(uri) and not uri.endswith("/"):
            yield [uri]
        else:
            skipped.add(files.suffix(uri) or "without a suffix", uri)


def _csv_rows(path: str, text: TextIO, header: Header, warn: bool) -> Iterator[list[str]]:
    width, column = len(header.names), _uri_column(header.names) or 0
    lines: list[str] = []  # Those of the row that is being read

    def noted(line: str) -> str:
        lines.append(line)
        return line

    reader = csv.reader(map(noted, text), delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            rows = [cells]
            if len(lines) > 1:
                unquoted = [line.rstrip("\r\n").split(header.separator) for line in lines]
                if any(len(row) >= width and is_image_name(row[column].strip(' "')) for row in unquoted[1:]):
                    rows = unquoted
                    if warn:
                        log.warning(
                            "%s, line %d, has a stray quote. The rows after it are read as they stand.", path, number
                        )
            for offset, row in enumerate(rows):
                if len(row) > width and any(map(str.strip, row[width:])):
                    raise InputError(
                        f"{path}, line {number + offset}, has {len(row)} cells under {width} column names. "
                        f"Put quotes around cells that hold {header.separator!r}."
                    )
                if any(map(str.strip, row)):
                    yield row if len(row) == width else (row + [""] * width)[:width]
            number += len(lines)
            lines.clear()
    except csv.Error as error:
        raise InputError(f"{path}, line {number}, has a stray quote ({error}). Remove it, or close it.") from None
