"""Caption rows as one file in another tool's format. Each writer streams, and returns the rows that it wrote."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ray_caption.artifacts.caption_output import EMBEDDING, model_column_names
from ray_caption.exports.cells import as_json, csv_cells, json_cells, side_by_side, with_items
from ray_caption.exports.selection import KEYWORD_SCORES
from ray_caption.progress import counted, log
from ray_caption.sources.uris import image_name, image_names
from ray_caption.storage import files
from ray_caption.storage.text_columns import bytes_of
from ray_caption.storage.threads import THREADS, map_ahead

_BATCH_BYTES = 4 * 2**20
_COCO_FILE = re.compile(r"(?:COCO_\w+_)?(\d{12})\.jpg")
_NUMBER = re.compile(r"(?:coco/)?(0|[1-9][0-9]*)")


def _write_jsonl(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> int:
    def lines(batch: pa.RecordBatch) -> pa.Array:
        keys = [f"{', ' if place else '{'}{as_json(name)}: " for place, name in enumerate(batch.column_names)]
        pairs = zip(keys, map(json_cells, batch.columns), strict=True)
        return side_by_side([*itertools.chain.from_iterable(pairs), "}\n"])

    rows = 0
    for texts in map_ahead(lines, _batches(parts), THREADS):
        file.write(bytes_of(texts).data)
        rows += len(texts)
    return rows


def _batches(parts: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """Text takes several times the room of numbers, so a part with embeddings is written in pieces."""
    for part in filter(len, parts):
        yield from filter(len, part.to_batches(max(1, len(part) * _BATCH_BYTES // max(1, part.nbytes))))


def _csv_lines(columns: Sequence[pa.Array], unescaped: int) -> tuple[pa.Array, int]:
    """Also returns how many cells were escaped."""
    cells, formulas = zip(*(csv_cells(each, place >= unescaped) for place, each in enumerate(columns)), strict=True)
    last = side_by_side([cells[-1], "\r\n"], nulls="replace")
    return side_by_side([*cells[:-1], last], ",", nulls="replace"), sum(formulas)


def csv_lines(rows: Iterable[Iterable[Any]], unescaped: int = 0) -> bytes:
    """For a few rows. Text that a spreadsheet would run gets a leading `'`, except in the first `unescaped` columns."""
    cells = ([pa.array([as_json(cell) if isinstance(cell, list | dict) else cell]) for cell in row] for row in rows)
    return b"".join(bytes_of(_csv_lines(row, unescaped)[0]).tobytes() for row in cells)


def write_csv(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO, own_headings: Sequence[str] = ()) -> int:
    """The first columns may be those of a user's own table, with `own_headings`. They go back as they came."""
    own = len(own_headings)
    file.write(csv_lines([[*own_headings, *schema.names[own:]]], own))
    rows = formulas = 0
    for texts, escaped in map_ahead(lambda batch: _csv_lines(batch.columns, own), _batches(parts), THREADS):
        file.write(bytes_of(texts).data)
        rows, formulas = rows + len(texts), formulas + escaped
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
    lists = scores.combine_chunks()
    rounded = pc.divide(pc.round(pc.multiply(lists.flatten().cast(pa.float64()), 1000.0)), 1000.0)
    return with_items(lists, rounded)


def _write_parquet(parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO) -> int:
    def write(part: pa.Table) -> int:
        writer.write_table(part.cast(schema))
        return len(part)

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        return sum(map_ahead(write, filter(len, parts), 1))  # One thread writes, in order, while the next part is read.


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

    return (part.append_column(column, image_names(part["uri"])) for part in parts), schema.append(column)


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
