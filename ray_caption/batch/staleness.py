"""The one rule for when a row is stale: something that went into it has changed.

That is its photo, a value in its prompt, or the topics that it was given. The model and its settings are the same for
all rows, so the recipe's `stale_before` covers them. If anything else has changed, the row is amended in place.

Local photos are checked as git checks files. One with its old size, time and stamp is unchanged, and is not read.
One that has only its old size is read, and its checksum decides.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_caption.artifacts.provenance import GIVEN_TOPICS, NOTED, checksums, read_notes
from ray_caption.artifacts.url_migration import with_new_uris
from ray_caption.errors import InputError
from ray_caption.sources.uris import is_url
from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage.tables import CHECKSUM, STAMP, TRANSIENT_ERRORS, ErrorKind, conform, read_parquet

Mask = NDArray[np.bool_]

_MOST_SWAPPED_SHARE = 0.1
"""If a larger share of the files are other files of the same size and time, they were restored and not swapped."""


class Unchecked(StrEnum):
    """Why a row's photo could not be compared with the one that was captioned. Each ends a sentence of the log."""

    URL = "URLs are asked for again only with `check_changes=True`"
    TURNED_OFF = "`check_changes=False` is set"
    NOT_FOUND = "their photos cannot be found or read now"
    NO_CHECKSUM = "their files are new copies, of the same size and time, and no checksum of the old ones was kept"


@dataclass(frozen=True)
class RowInputs:
    """What a table's rows take from the input, besides their photos."""

    list_columns: Sequence[pa.Field] = ()
    """Those that are copied into each row."""
    has_other_sources: bool = False
    """Whether some images come from a folder or a container, and so have nulls in all of those."""
    prompt_columns: Sequence[str] = ()
    fallback_prompt_columns: Sequence[str] = ()
    fallback_id: str | None = None
    given_topics: Callable[[str], str] | None = None
    """From a `uri` to the topics that the model is given, joined by spaces."""
    follows_content: bool = False
    """Whether a file that has only a new time keeps its row. Training data is known by its files' times."""
    new_uris: Mapping[str, str | None] | None = None
    """For a dry run, the `uri`s that a real run would first give some of the stored rows."""

    @cached_property
    def written(self) -> pa.Schema:
        """What the comparison needs of each stored row."""
        flags = [(name, pa.bool_()) for name in ("_redo", "_failed", "_denied", "_by_fallback")]
        texts = [(name, pa.string()) for name in ("uri", "source_version")]
        return pa.schema([*texts, ("_part", pa.int32()), *flags, *NOTED, *self.list_columns])

    @cached_property
    def amendments(self) -> pa.Schema:
        """The new values of a row that keeps its caption.

        `_edited` tells that its list columns have changed, `_touched` that its file has a new time, and `_suspect`
        that the file must first be read.
        """
        flags = [(name, pa.bool_()) for name in ("_edited", "_touched", "_suspect")]
        texts = [(name, pa.string()) for name in ("uri", "source_version")]
        return pa.schema([*texts, ("_part", pa.int32()), ("_row", pa.int64()), *flags, *NOTED, *self.list_columns])

    def topics_of(self, uris: pa.ChunkedArray) -> pa.Array:
        if self.given_topics is None:
            return pa.nulls(len(uris), pa.string())
        return pa.array(map(self.given_topics, uris.to_pylist()), pa.string())


def read_written(part: str, number: int, inputs: RowInputs, stale_before: str, retry_failed: bool) -> pa.Table:
    """A part's rows and their notes, with the columns of `inputs.written`."""
    texts = pa.schema([(name, pa.string()) for name in ("uri", "source_version", "error_kind", "run_id", "model_id")])
    topics = [pa.field("topics", pa.list_(pa.string()))] if inputs.given_topics else []
    wanted = pa.schema([*texts, *topics, *inputs.list_columns])
    rows = conform(read_parquet(part, wanted.names), wanted)
    notes = read_notes(part, rows["uri"])

    transient = pc.is_in(rows["error_kind"], value_set=TRANSIENT_ERRORS)
    failed = pc.and_not(rows["error_kind"].is_valid(), transient)
    never_replaced = pc.greater(notes["run_id"], rows["run_id"]).fill_null(False)
    redo = pc.or_(pc.or_(transient, never_replaced), pc.less(rows["run_id"], stale_before))
    by_fallback = pc.equal(rows["model_id"], pa.scalar(inputs.fallback_id, pa.string())).fill_null(False)
    columns = {name: rows[name] for name in rows.column_names} | {name: notes[name] for name in NOTED.names}
    if inputs.given_topics:  # A row without a note still shows its topics, unless a fallback has replaced them.
        shown = pc.if_else(by_fallback, None, pc.binary_join(rows["topics"], " "))
        columns[GIVEN_TOPICS] = pc.coalesce(notes[GIVEN_TOPICS], shown)
    columns |= {"_part": np.full(len(rows), number, np.int32), "_failed": failed, "_by_fallback": by_fallback}
    columns["_denied"] = pc.equal(rows["error_kind"], ErrorKind.DENIED.value)
    columns["_redo"] = pc.or_(redo, failed) if retry_failed else redo
    written = conform(pa.table(columns), inputs.written)
    return with_new_uris(written, inputs.new_uris) if inputs.new_uris else written


class Comparison:
    """Sets one stretch of the listing against the stored rows: first `compare` for each bucket, and then `verify`."""

    def __init__(self, inputs: RowInputs, check_changes: bool | None) -> None:
        self._inputs, self._check_changes = inputs, check_changes
        self.unchecked: Counter[Unchecked] = Counter()
        self.suspects = 0
        self._files = self._suspects_without_checksum = 0

    def compare(self, listed: pa.Table, written: pa.Table) -> tuple[Mask, Mask, pa.Table]:
        """Both tables have the same images, in the same order.

        Returns which rows are due, which of them have other inputs than before, and the amendments of the others.
        """
        inputs, failed = self._inputs, written["_failed"].to_numpy()
        if inputs.has_other_sources and inputs.list_columns:
            listed = _with_stored_cells(listed, written, [column.name for column in inputs.list_columns])
        edited = {column.name: _differ(listed[column.name], written[column.name]) for column in inputs.list_columns}
        topics = inputs.topics_of(listed["uri"])
        changed = _is_true(pc.not_equal(written[GIVEN_TOPICS], topics))
        for name in edited.keys() & inputs.prompt_columns:
            changed |= edited[name]
        for name in edited.keys() & inputs.fallback_prompt_columns:
            changed |= edited[name] & written["_by_fallback"].to_numpy()

        # A listed image without a version was not looked up, and keeps its row.
        touched = _is_true(pc.not_equal(listed["source_version"], written["source_version"].fill_null("")))
        restamped = _is_true(pc.not_equal(listed[STAMP], written[STAMP]))
        has_checksum = written[CHECKSUM].is_valid().to_numpy()
        may_be_same = touched & has_checksum & listed[STAMP].is_valid().to_numpy() & inputs.follows_content
        if may_be_same.any():
            may_be_same &= _is_true(pc.equal(_sizes(listed["source_version"]), _sizes(written[CHECKSUM])))
        due = written["_redo"].to_numpy() | changed | (touched & ~may_be_same) | (restamped & failed)
        denied = _is_true(written["_denied"])
        if denied.any():  # No signature is stored, so any refused one may have been renewed since.
            due |= denied & listed[SIGNED_URL].is_valid().to_numpy()
        suspect = (touched | restamped) & ~due
        if self._check_changes is False:
            self.unchecked[Unchecked.TURNED_OFF] += int((suspect & ~touched).sum())
            suspect &= touched

        self._count_unversioned(listed["uri"].filter(listed["source_version"].is_null().to_numpy() & ~due & ~failed))
        self._files += len(listed) - listed[STAMP].null_count
        self.suspects += int(suspect.sum())
        self._suspects_without_checksum += int((suspect & ~has_checksum).sum())

        is_edited = np.logical_or.reduce([np.zeros(len(listed), np.bool_), *edited.values()])
        lacks_stamp = pc.and_not(listed[STAMP].is_valid(), written[STAMP].is_valid()).to_numpy()
        columns = {name: listed[name] for name in ("uri", "_row", *edited)} | {
            "source_version": pc.coalesce(listed["source_version"], written["source_version"]),
            "_part": written["_part"],
            "_edited": is_edited,
            "_touched": touched,
            "_suspect": suspect,
            STAMP: pc.if_else(suspect | lacks_stamp, listed[STAMP], written[STAMP]),
            CHECKSUM: written[CHECKSUM],
            GIVEN_TOPICS: topics,
        }
        amended = (is_edited | suspect | lacks_stamp) & ~due
        return due, changed, conform(pa.table(columns), inputs.amendments).filter(amended)

    def verify(self, amendments: pa.Table) -> tuple[Mask, Mask, pa.Table]:
        """Read the files that are suspect. Returns what `compare` does, for these amendments."""
        suspect = amendments["_suspect"].to_numpy()
        if not suspect.any():
            return suspect, suspect, amendments
        stamps = pc.if_else(suspect, amendments[STAMP], None).to_pylist()
        now = pa.array(checksums(amendments["uri"].to_pylist(), stamps), pa.string())
        changed = _is_true(pc.not_equal(amendments[CHECKSUM], now))
        due = changed | (suspect & now.is_null().to_numpy(zero_copy_only=False))
        unknown = suspect & ~due & amendments[CHECKSUM].is_null().to_numpy()
        if self._suspects_without_checksum <= max(2, _MOST_SWAPPED_SHARE * self._files):
            due |= unknown
        else:
            self.unchecked[Unchecked.NO_CHECKSUM] += int(unknown.sum())
        place = amendments.column_names.index(CHECKSUM)
        return due, changed, amendments.set_column(place, CHECKSUM, pc.coalesce(amendments[CHECKSUM], now)).filter(~due)

    def _count_unversioned(self, uris: pa.ChunkedArray) -> None:
        if self._check_changes is False:
            self.unchecked[Unchecked.TURNED_OFF] += len(uris)
            return
        urls = 0 if self._check_changes else sum(map(is_url, uris.to_pylist()))
        self.unchecked.update({Unchecked.URL: urls, Unchecked.NOT_FOUND: len(uris) - urls})


def check_repeats(repeats: pa.Table, firsts: pa.Table, inputs: RowInputs) -> None:
    """An image has one row, so all its entries must ask the model the same. Both tables have the same images."""
    for name in (*inputs.prompt_columns, *inputs.fallback_prompt_columns):
        if name in repeats.column_names and (differ := _differ(repeats[name], firsts[name])).any():
            raise InputError(
                f"{repeats['uri'].filter(differ)[0]} is listed twice, with different values for the prompt's "
                f"{{{name}}}, and an output has one caption for each photo. Split the list so that no part has a "
                "photo twice, and give each part an output of its own."
            )


def _with_stored_cells(listed: pa.Table, written: pa.Table, names: Sequence[str]) -> pa.Table:
    """An image that was not found in a list says nothing about its row's list columns, so they stay as they are."""
    is_bare = np.logical_and.reduce([listed[name].is_null().to_numpy() for name in names])
    cells = pa.concat_tables([listed.select(names), written.select(names)])
    cells = cells.take(np.arange(len(listed)) + len(listed) * is_bare)
    for name in names:
        listed = listed.set_column(listed.column_names.index(name), name, cells[name])
    return listed


def _is_true(values: pa.ChunkedArray) -> Mask:
    return np.array(values.fill_null(False), np.bool_)


def _sizes(versions: pa.ChunkedArray) -> pa.ChunkedArray:
    """A local file's version begins with its size, and so does a checksum."""
    return pc.list_element(pc.split_pattern(versions, "-", max_splits=1), 0)


def _differ(new: pa.ChunkedArray, old: pa.ChunkedArray) -> Mask:
    """A null equals a null, and NaN equals NaN."""
    if new.equals(old):
        return np.zeros(len(new), np.bool_)
    if pa.types.is_string(new.type) or pa.types.is_integer(new.type) or pa.types.is_temporal(new.type):
        return _is_true(pc.coalesce(pc.not_equal(new, old), pc.xor(new.is_null(), old.is_null())))
    return np.array([repr(a) != repr(b) for a, b in zip(new.to_pylist(), old.to_pylist(), strict=True)], np.bool_)
