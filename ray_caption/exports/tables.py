"""Caption rows as one file in another tool's format. Each writer streams, and returns the rows that it wrote."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption.artifacts.caption_output import EMBEDDING, model_column_names
from ray_caption.exports.selection import KEYWORD_SCORES
from ray_caption.progress import counted, log
from ray_caption.sources.uris import image_name
from ray_caption.storage import files

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)?")
_COCO_FILE = re.compile(r"(?:COCO_\w+_)?(\d{12})\.jpg")
_NUMBER = re.compile(r"(?:coco/)?(0|[1-9][0-9]*)")


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which a list's own columns may hold."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_jsonl(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> int:
    rows = 0
    for part in parts:
        file.write("".join(_json(row) + "\n" for row in part.to_pylist()).encode())
        rows += len(part)
    return rows


def _csv_cell(value: Any, escape: bool) -> Any:
    if isinstance(value, list | dict):
        return _json(value)
    return f"'{value}" if escape and _is_formula(value) else value


def _is_formula(value: Any) -> bool:
    """Whether a spreadsheet would run it."""
    return isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(value)


def csv_lines(rows: Iterable[Iterable[Any]], unescaped: int = 0) -> bytes:
    """Text that a spreadsheet would run gets a leading `'`, except in the first `unescaped` columns."""
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(cell, place >= unescaped) for place, cell in enumerate(row)] for row in rows)
    return text.getvalue().encode()


def write_csv(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO, own_headings: Sequence[str] = ()) -> int:
    """The first columns may be those of a user's own table, with `own_headings`. They go back as they came."""
    own = len(own_headings)
    file.write(csv_lines([[*own_headings, *schema.names[own:]]], own))
    rows = formulas = 0
    for part in parts:
        columns = [column.to_pylist() for column in part.columns]
        file.write(csv_lines(zip(*columns, strict=True), own))
        formulas += sum(sum(map(_is_formula, cells)) for cells in columns[own:])
        rows += len(part)
    if formulas:
        cells = counted(formulas, "cell")
        log.warning("put a ' before %s that a spreadsheet would run; JSON Lines and Parquet change none", cells)
    return rows


def for_spreadsheets(parts: Iterable[pa.Table], schema: pa.Schema) -> tuple[Iterable[pa.Table], pa.Schema]:
    """An output's rows without their embeddings, which would be most of a CSV file, and with short keyword scores."""
    names = model_column_names(schema)
    kept = [name for name in schema.names if name != names.get(EMBEDDING.name)]

    def shorten(part: pa.Table) -> pa.Table:
        if scores := names.get(KEYWORD_SCORES):
            part = part.set_column(part.column_names.index(scores), scores, rounded_scores(part[scores]))
        return part.select(kept)

    if len(kept) < len(schema):
        log.info("CSV leaves out the embeddings. Parquet and JSON Lines have them.")
    return map(shorten, parts), pa.schema(map(schema.field, kept))


def rounded_scores(scores: pa.ChunkedArray) -> pa.Array:
    """As text, a float32 of 0.9 would be 0.8999999761581421."""
    rounded = [row and [round(score, 3) for score in row] for row in scores.to_pylist()]
    return pa.array(rounded, pa.list_(pa.float64()))


def _write_parquet(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> int:
    rows = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for part in filter(len, parts):
            writer.write_table(part.cast(schema))
            rows += len(part)
    return rows


def coco_id(row: dict[str, Any]) -> int | str:
    """The list's own `image_id`, else the number in a COCO file's name, else the `uri`."""
    if row.get("image_id") is not None:
        number = _NUMBER.fullmatch(str(row["image_id"]))
        return int(number[1]) if number else str(row["image_id"])
    number = _COCO_FILE.fullmatch(image_name(row["uri"]))
    return int(number[1]) if number else row["uri"]


def _write_coco(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> int:
    file.write(b"[")
    rows = 0
    for part in parts:
        for row in part.filter(part["caption"].is_valid()).to_pylist():
            file.write(b",\n" if rows else b"\n")
            file.write(json.dumps({"image_id": coco_id(row), "caption": row["caption"]}).encode())
            rows += 1
    file.write(b"\n]\n")
    return rows


WRITERS: dict[str, Callable[[Iterable[pa.Table], pa.Schema, BinaryIO], int]] = {
    "jsonl": _write_jsonl,
    "csv": write_csv,
    "parquet": _write_parquet,
    "coco": _write_coco,
}


TABLE_FORMATS = ("jsonl", "csv", "parquet")


def with_file_names(parts: Iterable[pa.Table], schema: pa.Schema) -> tuple[Iterable[pa.Table], pa.Schema]:
    """With the column `file_name` last, unless a list has brought its own."""
    if "file_name" in map(str.lower, schema.names):
        return parts, schema
    column = pa.field("file_name", pa.string())

    def names(part: pa.Table) -> pa.Array:
        return pa.array(
            [image_name(uri).encode(errors="backslashreplace") for uri in part["uri"].to_pylist()], column.type
        )

    return (part.append_column(column, names(part)) for part in parts), schema.append(column)


def format_for(dest: str | None) -> str:
    """The format that a file's suffix implies. JSON Lines if it implies none."""
    suffix = files.suffix(dest or "").removeprefix(".")
    if suffix in (*WRITERS, "html"):
        return suffix
    if suffix not in ("", "ndjson"):
        other = (
            "one JSON document of COCO results, use `format=coco`" if suffix == "json" else "another, name its `format`"
        )
        log.warning("%s gets JSON Lines. For %s.", dest, other)
    return "jsonl"
