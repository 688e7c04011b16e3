"""The `correct` command."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_caption.artifacts.caption_output import open_output
from ray_caption.artifacts.correcting import corrections_of, write_into_parts
from ray_caption.artifacts.corrections import (
    PERSON,
    PHOTO_CHANGED,
    CaptionTable,
    as_the_model_wrote,
    is_by_person,
    model_column_names,
)
from ray_caption.artifacts.journal import Entry, Journal
from ray_caption.datasets.annotations import read_datasets
from ray_caption.datasets.annotations.dataset import AnnotatedImage, Columns
from ray_caption.datasets.row_finder import RowFinder
from ray_caption.errors import InputError
from ray_caption.notebook import ShownAsTable
from ray_caption.progress import log
from ray_caption.sources.urls import without_secrets
from ray_caption.storage import files
from ray_caption.text.tokens import sentence_case


@dataclass
class CorrectionSummary(ShownAsTable):
    """What `correct` did. Each list has photos as the table names them, and none of those was changed."""

    corrected: int = 0
    undone: int = 0
    unchanged: int = 0
    """Photos for which the table only repeats what the model, or an earlier correction, said."""
    unmatched: list[str] = field(default_factory=list)
    """The output has no such photo."""
    ambiguous: list[str] = field(default_factory=list)
    """The name fits several of its photos."""
    conflicting: list[str] = field(default_factory=list)
    """The table has several different captions for the photo."""
    outdated: list[str] = field(default_factory=list)
    """The table is an export, and the row has been written again since. An edit looks like the earlier caption."""


class _Row(NamedTuple):
    part: str
    source_version: str | None
    run_id: str
    model_id: str | None
    caption: str | None
    model_caption: str | None
    is_corrected: bool
    photo_changed: bool | None


def correct(
    output: files.PathLike,
    table: files.PathLike,
    *,
    image_column: str | None = None,
    caption_column: str | None = None,
    undo: bool = False,
) -> CorrectionSummary:
    """Put people's captions in place of the model's. No later run replaces them. It works while a job is running.

    Args:
        output: A folder that `caption` wrote.
        table: Photos with their captions, in any layout that `prepare` reads. It may be an export that was edited.
        image_column: The table's column of photos, if its name is unusual.
        caption_column: Its column of captions, if its name is unusual.
        undo: Give the table's photos the model's captions again.

    Returns:
        How many captions were `corrected`, and by name the rows that were not taken, such as the `unmatched`.

    Raises:
        InputError: There is no such output, the table cannot be read, or it names no photo of the output.
    """
    rows_table, _ = open_output(files.resolve_writable(output))
    path, summary = files.resolve(table), CorrectionSummary()
    datasets = read_datasets(path, Columns(image_column, caption_column, prefers_generated=True))
    homes = [each.path if files.is_folder(each.path) else files.parent(each.path) for each in datasets]
    finders = [RowFinder(map(_name, each.images), home) for each, home in zip(datasets, homes, strict=True)]
    rows, said = _rows_named(rows_table, finders), defaultdict[str, list[AnnotatedImage]](list)
    for dataset, finder in zip(datasets, finders, strict=True):
        for image in dataset.images:
            uris = finder.rows_of(_name(image))
            if len(uris) == 1:
                said[uris[0]].append(image)
            else:
                (summary.ambiguous if uris else summary.unmatched).append(_shown(image))
    if not said and not summary.ambiguous:
        raise InputError(
            f"{table} names no photo of {output}: it has {', '.join(summary.unmatched[:3])}. "
            "If another column has the photos, name it in `image_column`."
        )

    journal = Journal(rows_table.folder)
    if undo:
        changes: dict[str, str | None] = {uri: None for uri in said if rows[uri].is_corrected}
        summary.undone, summary.unchanged = len(changes), len(said) - len(changes)
    else:
        changes = _new_captions(said, rows, journal, summary)
    journal.add(_entries(changes, rows))
    if not write_into_parts(rows_table.folder, journal):
        log.info("A job is writing to %s. Exports have the corrections now, and its parts will when it ends.", output)
    return summary


def _name(image: AnnotatedImage) -> str:
    return image.file or image.id


def _shown(image: AnnotatedImage) -> str:
    return without_secrets(_name(image))


def _rows_named(table: CaptionTable, finders: list[RowFinder]) -> dict[str, _Row]:
    found: dict[str, _Row] = {}
    for part in table.parts():
        rows = table.read_part(part, ["uri", "source_version", "run_id", "model_id", *table.affected_columns])
        rows = rows.filter(np.logical_or.reduce([finder.offer(rows["uri"]) for finder in finders]))
        columns = [rows[name].to_pylist() for name in ("uri", "source_version", "run_id", "model_id", "caption")]
        columns += [as_the_model_wrote(rows, "caption").to_pylist(), is_by_person(rows).tolist()]
        flag = model_column_names(rows.schema).get(PHOTO_CHANGED.name)
        columns.append(rows[flag].to_pylist() if flag else [None] * len(rows))
        found |= {uri: _Row(part, *cells) for uri, *cells in zip(*columns, strict=True)}
    return found


def _new_captions(
    said: dict[str, list[AnnotatedImage]], rows: dict[str, _Row], journal: Journal, summary: CorrectionSummary
) -> dict[str, str | None]:
    """The unedited rows of an export must neither pass for a person's, nor take back a later correction."""
    earlier = defaultdict(list)
    for entry in journal.entries:
        if entry.kind == "correction":
            earlier[entry.uri].append(entry.caption)
    changes: dict[str, str | None] = {}
    for uri, images in said.items():
        row, captions = rows[uri], {caption for image in images for caption in image.captions}
        marks = {image.export_mark for image in images} - {None}
        if marks:
            captions -= {form for text in (row.caption, row.model_caption, *earlier[uri]) for form in _exported(text)}
        if len(captions) > 1:
            summary.conflicting.append(_shown(images[0]))
        elif not captions - {row.model_caption, None if row.photo_changed else row.caption}:
            summary.unchanged += 1
        elif marks - {row.run_id, row.model_id, PERSON}:
            summary.outdated.append(_shown(images[0]))
        else:
            changes[uri] = captions.pop()
    summary.corrected = len(changes)
    return changes


def _exported(caption: str | None) -> list[str]:
    """The forms that an export may give it: in sentence case, and escaped for a spreadsheet."""
    texts = [caption, sentence_case(caption)] if caption else []
    return [(quote + text).strip() for text in texts for quote in ("", "'")]


def _entries(changes: dict[str, str | None], rows: dict[str, _Row]) -> list[Entry]:
    by_part, entries = defaultdict(list), []
    for uri in changes:
        by_part[rows[uri].part].append(uri)
    for part, uris in by_part.items():
        named = pa.table({"uri": uris, "source_version": [rows[uri].source_version for uri in uris]})
        entries += corrections_of(part, named, [changes[uri] for uri in uris])
    return entries
