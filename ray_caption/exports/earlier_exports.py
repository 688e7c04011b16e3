"""Writing an export of one file. It replaces a file only if that is an earlier export, which nobody has changed."""

import csv
import io
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, cast

import numpy as np

from ray_caption.artifacts.export_record import DigestingWriter, ExportRecord, record_path, stored_digest
from ray_caption.errors import DamagedFileError, InputError
from ray_caption.exports.tables import coco_id
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.tables import CAPTIONS, PartTable, open_parquet, read_schema
from ray_caption.text.tokens import sentence_case

# How a file begins that has no record: a page of `explain`, an export that was moved, or one that a release made.
_JSON_LINES = re.compile(rb'\{"uri": .*"error_kind": .*"model_id": ')
_CSV = re.compile(rb"(\xef\xbb\xbf)?uri,caption,score,topics,alternatives,error,error_kind,")
_COCO = re.compile(rb'\[\n(\]|\{"image_id": .*"caption": )')
_PAGE = re.compile(rb"<!doctype html>.{0,500}<title>(Captions|What the model saw)</title>", re.DOTALL)
_JOINED = re.compile(rb'[^\n]*caption_error(,|": .*")(generated_)*caption_model_id')
_WAY_ON = "Use another name, or `overwrite=True`."


def write_export(
    path: str, write: Callable[[BinaryIO], int], table: PartTable | None, teachers: list[str], overwrite: bool
) -> int:
    """Write the file and its record. Returns what `write` returns."""
    real_path = files.follow_link(path)
    name = files.name(real_path)
    earlier = None if overwrite else check_replaceable(real_path, table)
    if earlier and not files.stat(record_path(real_path)) and _is_joined(real_path):
        _keep_copy(real_path, earlier)
    with files.open_write(path) as file:
        digesting = DigestingWriter(file)
        rows = write(cast(BinaryIO, digesting))
        if file.readable():  # A pipe or a device gets no record.
            # The record comes first and has both contents, so that a kill leaves the file ours.
            record = ExportRecord(teachers=teachers, digests={name: digesting.digest()})
            record.earlier_digests = {name: earlier} if earlier else {}
            record.save(record_path(real_path))
    return rows


def checked_target(path: files.PathLike, output: files.PathLike, overwrite: bool) -> str:
    """The file for a result that is slow to make. A mistake in it is told before the work."""
    target = files.resolve_writable(path)
    if files.is_folder(target) or files.is_under(target, files.resolve(output)):
        raise InputError(f"{path} is a folder, or is inside the output. Name a file elsewhere.")
    if not overwrite:
        check_replaceable(files.follow_link(target))
    return target


def check_replaceable(path: str, table: PartTable | None = None) -> str | None:
    """Refuse a file that is not ours. Returns the digest of one that is. `table` is the output being exported."""
    info = files.stat(path)
    if info is None or not info.size:
        return None
    digest, record = stored_digest(path) or "", ExportRecord.find(record_path(path))
    if record and not record.owns(files.name(path), digest):
        raise InputError(f"{path} has changed since it was exported, and those changes would be lost. {_WAY_ON}")
    if not record and not _is_unrecorded_export(path, table):
        raise InputError(f"{path} exists, and is not an earlier export, or is an edited one. {_WAY_ON}")
    return digest


def _is_unrecorded_export(path: str, table: PartTable | None) -> bool:
    """It must have columns that no other tool writes, or else nothing but the output's own captions."""
    with files.open_read(path) as file:
        start = file.read(1 << 16)
        if table is None:
            return bool(_PAGE.match(start))
        file.seek(0)
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        try:
            if start.startswith(b"PAR1") and not _is_joined(path):
                return _is_parquet_export(path) and _is_unedited(table, _parquet_rows(path))
            if _COCO.match(start):
                return _has_only_results_of(table, json.load(text))
            if _JSON_LINES.match(start):
                return _is_unedited(table, map(json.loads, text))
            if _CSV.match(start):
                return _is_unedited(table, csv.DictReader(text))
        except (ValueError, KeyError, TypeError, AttributeError, csv.Error, DamagedFileError):  # We wrote no such row.
            return False
    return bool(_PAGE.match(start)) or _is_joined(path)


def _is_joined(path: str) -> bool:
    start = files.read_range(path, 0, 1 << 16)
    if start.startswith(b"PAR1"):
        return any(name.endswith("caption_model_id") for name in read_schema(path).names)
    return bool(_JOINED.match(start))


def _keep_copy(path: str, digest: str) -> None:
    """Nothing tells an edit of a joined table from a change of its catalogue, so the table is kept as it was."""
    copy = files.join(files.parent(path), f".{digest}{files.suffix(path)}.earlier")
    with files.open_read(path) as source, files.open_write(copy) as file:
        shutil.copyfileobj(source, file)
    if not files.is_remote(path):
        with suppress(OSError):  # Some mounts have no modes.
            shutil.copymode(path, copy)
    log.warning("%s has no record that would show edits, so a copy of it is kept in %s", path, copy)


def _is_parquet_export(path: str) -> bool:
    # An output's own part has the same columns, and the mark of its format besides.
    schema = read_schema(path)
    return schema.names[: len(CAPTIONS)] == CAPTIONS.names and not schema.metadata


def _parquet_rows(path: str) -> Iterator[dict[str, Any]]:
    with open_parquet(path) as parquet:
        for batch in parquet.iter_batches(1024):
            yield from batch.to_pylist()


def _has_only_results_of(table: PartTable, results: list[dict[str, Any]]) -> bool:
    ours = _hashes((coco_id(row), _wording(row)) for row in _rows(table, ["uri", "caption", "image_id"]))
    theirs = _hashes((row["image_id"], _wording(row)) for row in results)
    return all(len(row) == 2 for row in results) and bool(np.isin(theirs, ours).all())


def _is_unedited(table: PartTable, exported: Iterable[dict[str, Any]]) -> bool:
    """It has no further columns, and a row that the output still has from the same run has the same caption."""
    columns = {*table.schema.names, "file_name"}

    def checked(row: dict[str, Any]) -> dict[str, Any]:
        if not all(name in columns or name.removeprefix("'") in columns for name in row):
            raise ValueError("it has a column that the output lacks")
        return row

    def keys(rows: Iterable[dict[str, Any]]) -> np.ndarray:
        pairs = (((row["uri"], row["run_id"]), (row["uri"], _wording(row))) for row in rows)
        return _hashes(key for pair in pairs for key in pair).reshape(-1, 2)

    ours, theirs = keys(_rows(table, ["uri", "caption", "run_id"])), keys(map(checked, exported))
    is_still_there = np.isin(theirs[:, 0], ours[:, 0])
    return bool(np.isin(theirs[is_still_there, 1], ours[:, 1]).all())


def _rows(table: PartTable, columns: list[str]) -> Iterator[dict[str, Any]]:
    for part in table.read([name for name in columns if name in table.schema.names]):
        yield from part.to_pylist()


def _wording(row: dict[str, Any]) -> str:
    """A caption, whether or not it was exported in sentence case or escaped for a spreadsheet."""
    caption = (row["caption"] or "").lstrip("'")
    return caption and sentence_case(caption)


def _hashes(keys: Iterable[object]) -> np.ndarray:
    """Eight bytes a row, so that millions fit in memory."""
    return np.fromiter(map(hash, keys), np.int64)
