"""The `export` command."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import BinaryIO

import pyarrow as pa

from ray_caption.artifacts.batch_run import run_ids
from ray_caption.artifacts.caption_output import open_output
from ray_caption.artifacts.correcting import warn_of_changed_photos
from ray_caption.config.settings import UrlSettings
from ray_caption.errors import InputError
from ray_caption.exports.earlier_exports import write_export
from ray_caption.exports.selection import Selection
from ray_caption.exports.set_folder import SetFolder
from ray_caption.exports.sidecar_places import SidecarLayout
from ray_caption.exports.sidecars import SIDECARS, write_sidecars
from ray_caption.exports.tables import TABLE_FORMATS, WRITERS, for_spreadsheets, format_for, with_file_names, write_csv
from ray_caption.exports.training_sets import TRAINING_SETS, write_training_set
from ray_caption.storage import files
from ray_caption.storage.tables import PartTable

FORMATS = (*WRITERS, "html", *SIDECARS, *TRAINING_SETS)


def export(
    output: files.PathLike,
    format: str | None = None,
    dest: files.PathLike | None = None,
    *,
    since: str | int | None = None,
    overwrite: bool = False,
    join: files.PathLike | None = None,
    image_column: str | None = None,
    min_confidence: float | None = None,
    search: str | None = None,
    sentence_case: bool = False,
    short_names: bool = False,
    allow_private_urls: bool = False,
    keep_noai: bool = False,
) -> int:
    """Write an output's captions in another format, one part at a time.

    Args:
        output: A folder that `caption` wrote.
        format: "jsonl", "csv", "parquet" or "coco"; "html" for a gallery; "sidecar" or "xmp" for a file per image; or
            "webdataset" or "huggingface" for a training set. The default follows the suffix of `dest`, or is "jsonl".
        dest: Where to write. Without it, text formats go to standard output, and sidecars beside their images.
        since: A run's id or number. Only what later runs wrote is exported.
        overwrite: Replace a file that we did not export or that was edited, a much larger training set, or other text
            in sidecars.
        join: A list of photos. A table's format then has this list's own rows, each with its caption or the reason
            for none. Any other format has only the photos that it names, and fetches URLs with its signatures.
        image_column: The column of `join` that names the photos. By default it is chosen as `caption` chooses it.
        min_confidence: Leave out less confident captions, and error rows. Sidecars and training sets leave out the
            doubtful ones by default, and 0 keeps them.
        search: Only captions that have all of these words.
        sentence_case: Give each caption a capital and a full stop.
        short_names: Name an XMP sidecar `a.xmp`, not `a.jpg.xmp`.
        allow_private_urls: Let a format that holds photos fetch them from private addresses too.
        keep_noai: Let a training set have photos that are served with `X-Robots-Tag: noai` or `noimageai`.

    Returns:
        The number of rows written.

    Raises:
        InputError: There is no such output, format or run, or `dest` does not suit the format.
        TemporaryError: Storage did not answer for a photo of a training set.
    """
    format = format or format_for(os.fspath(dest or ""))
    if format not in FORMATS:
        raise InputError(f"There is no format {format}. Use one of: {', '.join(FORMATS)}.")
    if image_column and join is None:
        raise InputError("`image_column` names a column of the table to join, so it needs `join`.")
    table, recipe = open_output(output)
    target = files.resolve_writable(dest) if dest is not None else None
    if target and files.is_under(target, table.folder):
        raise InputError(f"{dest} is inside the output, where Parquet readers would trip over it. Export elsewhere.")
    warn_of_changed_photos(table)
    selection = Selection(_first_run_after(table, since), min_confidence, search, sentence_case)
    urls = UrlSettings(allow_private_urls=allow_private_urls, skip_noai=format in TRAINING_SETS and not keep_noai)
    teachers = [choice.describe_names() for choice in recipe.choices]
    is_delivery = format in (*SIDECARS, *TRAINING_SETS)
    rows: Iterable[pa.Table]
    rows = selection.rows_to_deliver(table, recipe.min_confidence) if is_delivery else selection.rows(table)

    def write_file(write: Callable[[BinaryIO], int], teachers: list[str]) -> int:
        if target is None:
            return _write_to_standard_output(write, format)
        if files.is_folder(target):
            raise InputError(f"{target} is a folder. Name a file for the {format} export.")
        return write_export(target, write, table, teachers, overwrite)

    if join is not None:
        from ray_caption.exports import joining  # Only a join pays for importing DuckDB.

        catalogue = files.resolve(join)
        columns = joining.joined_columns(catalogue, image_column, table.schema, as_text=format == "csv")
        if format in TABLE_FORMATS:
            _check_join(catalogue, target, selection)
            parts = selection.marked_rows(table, without=joining.unjoined_columns(table.schema))
            joined = joining.join_captions(catalogue, image_column, columns, parts)
            write_own_csv = functools.partial(write_csv, own_headings=columns.own_headings)
            write = write_own_csv if format == "csv" else WRITERS[format]
            # `prepare` would read the table's own captions, if it has any.
            has_own_captions = "caption" in (heading.strip().lower() for heading in columns.own_headings)
            return write_file(functools.partial(write, joined, columns.schema), [] if has_own_captions else teachers)
        rows = joining.listed_rows(catalogue, image_column, rows)
    if format in SIDECARS:
        layout = SidecarLayout(table, recipe.input_root, target)
        return write_sidecars(format, rows, layout, teachers, short_names, overwrite)
    if format in TRAINING_SETS:
        if target is None:
            raise InputError(f"The format {format} needs a folder to go to. Name it in `dest`.")
        folder = SetFolder(target, overwrite, only_new_rows=since is not None)
        return write_training_set(format, rows, folder, teachers, urls)
    schema = table.schema
    if format == "csv":
        rows, schema = for_spreadsheets(rows, schema)
    if format in TABLE_FORMATS:
        rows, schema = with_file_names(rows, schema)
    if format in WRITERS:
        return write_file(functools.partial(WRITERS[format], rows, schema), teachers)
    from ray_caption.pages.gallery import write_gallery  # Only a page pays for importing Jinja.

    return write_file(functools.partial(write_gallery, rows, schema, recipe=recipe, urls=urls), teachers)


def _check_join(catalogue: str, target: str | None, selection: Selection) -> None:
    if target and files.follow_link(target) == files.follow_link(catalogue):
        raise InputError(f"{target} is the table to join. Write to another file.")
    if selection.first_run or selection.search:
        raise InputError("A joined table has every row of the list, so `join` cannot go with `since` or `search`.")


def _write_to_standard_output(write: Callable[[BinaryIO], int], format: str) -> int:
    if format == "parquet" or (format == "html" and sys.stdout.isatty()):
        raise InputError(f"The format {format} needs a file to go to. Name it in `dest`.")
    sys.stdout.flush()
    return write(sys.stdout.buffer)


def _first_run_after(table: PartTable, since: str | int | None) -> str:
    if since is None:
        return ""
    known = run_ids(table.folder)
    number = str(since).partition("-")[0].zfill(6)
    if str(since) not in known and not (str(since).isdigit() and any(run_id[:6] == number for run_id in known)):
        raise InputError(f"{table.folder} has no run {since}. Its latest runs are: {', '.join(known[-3:])}.")
    return f"{int(number) + 1:06d}"
