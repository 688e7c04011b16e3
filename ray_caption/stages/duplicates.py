"""The `duplicates` command."""

import functools
from typing import TypedDict

import pyarrow as pa

from ray_caption.config.settings import UrlSettings
from ray_caption.errors import InputError
from ray_caption.exports.earlier_exports import checked_target, write_export
from ray_caption.exports.tables import TABLE_FORMATS, WRITERS
from ray_caption.retrieval.copies import find_copies
from ray_caption.storage import files

_COLUMNS = pa.schema({"group": pa.int64(), "uri": pa.string()})


class Duplicate(TypedDict):
    """A photo that has a near copy. Its copies have the same `group`."""

    group: int
    uri: str


def duplicates(
    output: files.PathLike,
    dest: files.PathLike | None = None,
    *,
    overwrite: bool = False,
    allow_private_urls: bool = False,
) -> list[Duplicate]:
    """Find an output's photos that are resized, recompressed or lightly edited copies of each other. None is deleted.

    Args:
        output: A folder that `caption` wrote. Its photos must still be readable. With embeddings, fewer are read.
        dest: A .csv, .jsonl or .parquet file to write the result to.
        overwrite: Replace a file that we did not write, or that was edited.
        allow_private_urls: Fetch photos from private addresses too.

    Returns:
        A dict with `group` and `uri` for each photo that has a copy. Groups are numbered from 1.

    Raises:
        InputError: There is no such output, none of its photos can be read, or `dest` cannot be used.
        TemporaryError: Storage did not answer for a photo.
    """
    target = None if dest is None else checked_target(dest, output, overwrite)
    format = files.suffix(target or "").removeprefix(".")
    if target and format not in TABLE_FORMATS:
        raise InputError(f"{dest} must end in .csv, .jsonl or .parquet, which decides the table's format.")
    groups = find_copies(output, UrlSettings(allow_private_urls=allow_private_urls))
    rows = [Duplicate(group=number, uri=uri) for number, group in enumerate(groups, 1) for uri in group]
    if target:
        write = functools.partial(WRITERS[format], [pa.Table.from_pylist(rows, _COLUMNS)], _COLUMNS)
        write_export(target, write, None, [], overwrite)
    return rows
