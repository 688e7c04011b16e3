"""The rows of a list, whatever its format: lines of text, CSV, JSON Lines or Parquet. Text may be gzipped."""

import csv
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus

import pyarrow as pa

from ray_caption.errors import InputError
from ray_caption.sources.folders import Skipped, may_be_image
from ray_caption.sources.photo_columns import (
    USUAL_COLUMNS,
    column_named,
    find_photo_column,
    is_photo_heading,
    names_photo,
    no_photo_column,
)
from ray_caption.sources.text_tables import Header, TextTable, open_table, text_columns
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.tables import open_parquet
from ray_caption.storage.text_files import open_lines, parse_json, text_suffix

_TABLES, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
TEXT_LIST_SUFFIXES = (".txt", ".lst", ".list", *_TABLES, *_JSON_LINES)

_BATCH_ROWS = 16_384
_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_INVENTORY_ROW = re.compile(rf'"{_BUCKET.pattern}","(?!https?://)[^"\s]+"(,"[^"]*")*\s*')
_ARROW_TYPES = {
    frozenset({"bool"}): pa.bool_(),
    frozenset({"int"}): pa.int64(),
    frozenset({"float"}): pa.float64(),
    frozenset({"int", "float"}): pa.float64(),
    frozenset({"texts"}): pa.list_(pa.string()),
}
"""By the kinds of value that a key of JSON Lines has. Any other mix is kept as text."""


def is_text_table(path: str) -> bool:
    return text_suffix(path) in _TABLES


def read_rows(path: str, skipped: Skipped | None, image_column: str | None) -> Iterator[pa.Table]:
    """Batches with the list's own columns."""
    if is_text_table(path):
        return _read_csv(path, skipped, image_column)
    if text_suffix(path) in _JSON_LINES:
        return _read_json_lines(path)
    return _read_parquet(path) if files.suffix(path) == ".parquet" else _read_lines(path, image_column)


def _check_names(path: str, names: Sequence[str]) -> None:
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise InputError(f"{path} has two columns named {repeated[0]}. Rename one.")


def _read_parquet(path: str) -> Iterator[pa.Table]:
    with open_parquet(path) as parquet:
        names = parquet.schema_arrow.names
        _check_names(path, names)
        for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
            table = pa.Table.from_arrays(batch.columns, names)
            yield table.select([name for name in names if not name.startswith("__index_level_")])


def _read_lines(path: str, image_column: str | None) -> Iterator[pa.Table]:
    """The one column has no name, so it answers to any that was given for the job's other lists."""
    with open_lines(path) as lines:
        while text := "".join(itertools.islice(lines, _BATCH_ROWS)):
            entries = filter(str.strip, text.replace("\r", "\n").split("\n"))
            yield pa.table({image_column or "uri": pa.array(entries, pa.string())})


def _read_json_lines(path: str) -> Iterator[pa.Table]:
    schema, records = _json_schema(path, files.stat(path)), _records(path)
    while batch := list(itertools.islice(records, _BATCH_ROWS)):
        columns = [[_json_cell(record.get(column.name), column.type) for record in batch] for column in schema]
        yield pa.table(list(map(pa.array, columns, schema.types)), schema=schema)


def _records(path: str) -> Iterator[dict[str, Any]]:
    with open_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                record = parse_json(line, f"{path}, line {number},")
                if not isinstance(record, dict):
                    raise InputError(f'{path}, line {number}, is not an object, such as {{"file_name": "a.jpg"}}.')
                yield record


@functools.lru_cache(maxsize=4096)
def _json_schema(path: str, version: FileInfo | None) -> pa.Schema:
    """From the whole file, since a key or a kind of value may first come in the last line."""
    kinds: dict[str, set[str]] = defaultdict(set)
    for record in _records(path):
        for key, value in record.items():
            kinds[key].add(_json_kind(value))
    return pa.schema({key: _ARROW_TYPES.get(frozenset(own - {"NoneType"}), pa.string()) for key, own in kinds.items()})


def _json_kind(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "texts"
    return "long" if isinstance(value, int) and abs(value) >= 2**63 else type(value).__name__


def _json_cell(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str) or not pa.types.is_string(kind):
        return value
    return json.dumps(value, ensure_ascii=False)


def _read_csv(path: str, skipped: Skipped | None, image_column: str | None) -> Iterator[pa.Table]:
    with open_table(path) as table:
        first_row = table.find_header(any)
        if first_row is None:
            return
        named = _named_header(table, [image_column] if image_column else USUAL_COLUMNS)
        if not named and _INVENTORY_ROW.fullmatch(table.first_lines[first_row.lines.start]):
            rows = _inventory_rows(table, first_row, skipped or Skipped())
            while batch := list(itertools.islice(rows, _BATCH_ROWS)):
                yield text_columns(batch, [image_column or "uri"])
            return
        found = named or _shop_header(table) or _header_by_content(table, image_column)
        if found is None:
            raise no_photo_column(path, first_row.names, image_column)
        header, column = found
        _check_names(path, header.names)
        yield from table.batches(header, column, _BATCH_ROWS, warn=bool(skipped))


def _named_header(table: TextTable, wanted: Sequence[str]) -> tuple[Header, int] | None:
    """With the place of the wanted column. A row that names a photo is no header, even if its caption is "image"."""
    header = table.find_header(lambda cells: column_named(cells, wanted) is not None and not _is_row(cells))
    return (header, column_named(header.names, wanted) or 0) if header else None


def _shop_header(table: TextTable) -> tuple[Header, int] | None:
    """One with a column such as `Images`. On its own, that word may be the table's title."""
    header = table.find_header(
        lambda cells: sum(map(bool, cells)) > 1 and any(map(is_photo_heading, cells)) and not _is_row(cells)
    )
    return (header, list(map(is_photo_heading, header.names)).index(True)) if header else None


def _is_row(cells: Sequence[str]) -> bool:
    return any(map(names_photo, cells))


def _header_by_content(table: TextTable, image_column: str | None) -> tuple[Header, int] | None:
    """For a table with unusual names, or none. Its separator is the first that gives its rows one width."""
    for separator in ("\t", ",", ";", "|", None):
        rows = _first_rows(table, separator)
        with_photo = [cells for cells in rows.values() if _is_row(cells)]
        widths = set(map(len, with_photo))
        if len(widths) != 1 or (separator and widths == {1}):
            continue
        start = next(number for number, cells in rows.items() if len(cells) in widths)
        header = Header(range(start, start + 1), separator or "\t", rows[start])
        if _is_row(rows[start]):
            header = header.as_first_row([f"column_{place}" for place in range(1, len(rows[start]) + 1)])
        return header, find_photo_column(table.path, text_columns(with_photo, header.headings), image_column)
    return None


def _first_rows(table: TextTable, separator: str | None) -> dict[int, list[str]]:
    """By their lines' numbers. Between tabs and bars, quotes are often plain text."""
    rows = {}
    for number, line in enumerate(table.first_lines):
        text = line.rstrip("\r\n")
        if text.strip():
            rows[number] = text.split(separator) if separator else [text]
        if '"' in text and separator:
            with suppress(csv.Error):
                cells = next(csv.reader([text], delimiter=separator, strict=True))
                rows[number] = cells if separator in ",;" or len(cells) == len(rows[number]) else rows[number]
    return rows


def _inventory_rows(table: TextTable, first_row: Header, skipped: Skipped) -> Iterator[list[str]]:
    """S3 Inventory has no header. Each row begins with the bucket and the URL-encoded key, in quotes."""
    header = first_row.as_first_row(["bucket", "key", *first_row.names[2:]])
    for _, (bucket, key, *_) in table.rows(header, image_column=1):
        if not (_BUCKET.fullmatch(bucket) and key):
            raise no_photo_column(table.path, first_row.names, None)
        uri = f"s3://{bucket}/{unquote_plus(key)}"
        if may_be_image(uri) and not uri.endswith("/"):
            yield [uri]
        else:
            skipped.add(files.suffix(uri) or "without a suffix", uri)
