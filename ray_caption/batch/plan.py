"""What is left to do: the listing, less the rows that are already written.

The written rows are the only record of progress, so no checkpoint can disagree with them. Both sides are spilled to
disk in hash buckets and compared a bucket at a time, which keeps memory at a few bytes an image.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_caption.batch.scratch import BUCKETS, Scratch, bucket_groups, rebatch
from ray_caption.batch.spool import Spool
from ray_caption.batch.staleness import Comparison, Mask, RowInputs, Unchecked, check_repeats, read_written
from ray_caption.batch.tasks import cut_into_tasks
from ray_caption.progress import meter
from ray_caption.sources.listing import Listing
from ray_caption.storage.tables import PartTable, rows_where
from ray_caption.storage.threads import THREADS, map_ahead

DONE, NEW = -2, -1
"""An image's status in a table, unless it is the number of the part whose row it is to replace."""

_SAMPLE_PER_BUCKET = 2
_VERIFIED_AT_ONCE = 4096
_GROWTH = 1.5  # Each stretch costs a comparison and a new pool of workers, so there must be few.
_IDLE_GROWTH = 8
"""While all is done already, no worker waits for the next stretch, and each costs a comparison with every row."""
_PLACES = pa.schema([("uri", pa.string()), ("_part", pa.int32())])


@dataclass(frozen=True)
class Target:
    """A table to bring up to date."""

    table: PartTable
    retry_failed: bool = False
    stale_before: str = ""
    """Rows whose `run_id` sorts before this are done again."""
    stamp: dict[str, str] = field(default_factory=dict)
    """Columns with the same value in each new row."""
    model_columns: Sequence[str] = ()
    """A row that is done again keeps no old value in these. It keeps those of any other column that it lacks."""
    delete_old_rows: Callable[[], None] | None = None
    """If set, the plan ignores the table's rows. The writer calls this once a new image has succeeded."""
    inputs: RowInputs = field(default_factory=RowInputs)


@dataclass
class Backlog:
    """One target's share of a plan."""

    target: Target
    parts: list[str]
    row_status: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each listed image: DONE, NEW, or an index into `parts`."""
    failed_before: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    changed: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
    """For each listed image: whether its row is known to be from other inputs, though its version may be the same."""
    amendments: Iterator[pa.Table] = field(default_factory=lambda: iter(()))
    """New values for rows that keep their captions, a few parts at a time."""
    is_second_pass: bool = False
    """The run has made these rows from the same inputs already, so the notes on them stand."""
    edited: int = 0
    """Rows whose list columns are amended."""
    unchecked: Counter[Unchecked] = field(default_factory=Counter)
    failed_earlier: int = 0
    """Images with a lasting error that this run leaves alone."""
    part_rows: list[int] = field(default_factory=list)
    vanished: int = 0
    """Rows whose image should have been listed, and was not."""
    covered: int = 0
    """Rows whose image should have been listed, those included."""
    unlisted_sample: list[tuple[str, str | None]] = field(default_factory=list)
    """The `uri` and version of a few rows whose image was not listed, whether it should have been or not."""
    mended_containers: list[pa.Table] = field(default_factory=list)
    """The error rows of containers that have now been read whole."""

    def make_room(self, listed: int) -> None:
        more = (0, listed - len(self.row_status))
        self.row_status = np.pad(self.row_status, more, constant_values=DONE)
        self.failed_before = np.pad(self.failed_before, more)
        self.changed = np.pad(self.changed, more)

    def mark_due(self, rows: pa.Table, due: Mask, changed: Mask) -> None:
        """`rows` has the `_row` and the `_part` of images that have a row already."""
        numbers = rows["_row"].to_numpy()
        self.row_status[numbers] = np.where(due, rows["_part"].to_numpy(), DONE)
        self.changed[numbers] = changed


class Plan:
    """A run's listing, kept on disk, and which of its images each target still lacks.

    Until its `spool` is whole, it has only the images listed so far, and knows of none that has vanished.
    """

    def __init__(self, scratch: str, listing: Listing) -> None:
        self._scratch, self.listing = Scratch(scratch), listing
        self.spool = Spool(self._scratch, listing)
        self.repeated = 0
        self._found_work = False
        self.backlogs: list[Backlog] = []
        self.count_under_way: Callable[[], int] = lambda: 0
        """Results that the workers have made, and not yet handed over."""
        self.add_columns: Callable[[pa.Table], pa.Table] = lambda items: items
        """Gives the pending images what their model is to be told, beyond the listing."""

    @property
    def listed(self) -> int:
        """Distinct images, once there has been a comparison."""
        return self.spool.rows - self.repeated

    def compare(self, target: Target) -> Backlog:
        """Set the listing against a table. The table is read only now, however much is listed later."""
        backlog = Backlog(target, [] if target.delete_old_rows else target.table.parts())
        self._scratch.spill(f"written{len(self.backlogs)}", target.inputs.written, _written_rows(backlog))
        self.backlogs.append(backlog)
        self._update(len(self.backlogs) - 1)
        return backlog

    def grow(self, to_the_end: bool = False) -> None:
        """Take in the next stretch of the listing."""
        if to_the_end:
            with meter("Listing", None) as shown:
                self.spool.extend(on_progress=shown.update)
        else:
            self.spool.extend((_GROWTH if self._found_work else _IDLE_GROWTH) * self.spool.rows)
        for number in range(len(self.backlogs)):
            self._update(number)

    def _update(self, number: int) -> None:
        """Give the newly listed images their status in one backlog."""
        backlog = self.backlogs[number]
        first_new, inputs = len(backlog.row_status), backlog.target.inputs
        backlog.make_room(self.spool.rows)
        self.repeated, backlog.unlisted_sample = 0, []
        comparison, has_amendments = Comparison(inputs, self.listing.check_changes), False
        with (
            self._scratch.writer("vanished", _PLACES) as vanished,
            self._scratch.writer("unverified", inputs.amendments) as unverified,
        ):
            for buckets in bucket_groups(self.spool.rows + sum(backlog.part_rows)):
                listed, written = self.spool.buckets(buckets), self._scratch.bucket(f"written{number}", *buckets)
                unique = _first_of_each(listed, inputs)
                self.repeated += len(listed) - len(unique)
                amendments, unlisted = _settle(unique, written, backlog, first_new, comparison)
                unverified.write_table(amendments)
                has_amendments |= bool(len(amendments))
                sample = unlisted.filter(pc.invert(unlisted["_failed"]))[
                    : _SAMPLE_PER_BUCKET * len(buckets)
                ].to_pylist()
                backlog.unlisted_sample += [(row["uri"], row["source_version"]) for row in sample]
                if self.spool.is_whole:
                    gone = self._gone(unlisted.select(_PLACES.names), backlog)
                    backlog.vanished += len(gone)
                    backlog.covered += len(written) - len(unlisted) + len(gone)
                    vanished.write_table(gone)

        if has_amendments:
            name = f"amendments{number}-{first_new}"
            self._scratch.spill(name, inputs.amendments, self._verified(comparison, backlog), key=_part_as_text)
            amended = (self._scratch.bucket(name, bucket) for bucket in range(BUCKETS))
            backlog.amendments = itertools.chain(backlog.amendments, amended)
        backlog.unchecked += comparison.unchecked
        self._found_work |= bool((backlog.row_status != DONE).any())

    def _verified(self, comparison: Comparison, backlog: Backlog) -> Iterator[pa.Table]:
        """The amendments that still hold once the suspect files have been read. The other rows become due."""
        unverified = (pa.Table.from_batches([batch]) for batch in self._scratch.reader("unverified"))
        progress = meter("Checking changed files", comparison.suspects) if comparison.suspects else nullcontext()
        with progress as shown:
            for rows in rebatch(unverified, _VERIFIED_AT_ONCE):
                due, changed, amendments = comparison.verify(rows)
                backlog.mark_due(rows, due, changed)
                backlog.edited += int(amendments["_edited"].to_numpy().sum())
                if shown:
                    shown.update(shown.done + int(rows["_suspect"].to_numpy().sum()))
                yield amendments

    def _gone(self, unlisted: pa.Table, backlog: Backlog) -> pa.Table:
        """The rows whose image should have been listed. Those of mended containers go to the backlog instead."""
        gone = unlisted.filter(pa.array(map(self.listing.covers, unlisted["uri"].to_pylist()), pa.bool_()))
        is_mended = pc.is_in(gone["uri"], value_set=pa.array(self.listing.whole_containers, pa.string()))
        backlog.mended_containers.append(gone.filter(is_mended))
        return gone.filter(pc.invert(is_mended))

    def redo_only(self, target: Target, columns: Sequence[str], pick: Callable[[pa.Table], pa.Array]) -> Backlog:
        """Plan anew, for the listed images whose rows `pick` chooses. It is shown these columns of each part."""
        backlog = Backlog(target, target.table.parts(), is_second_pass=True)
        backlog.make_room(self.spool.rows)

        def picked() -> Iterator[pa.Table]:
            for number, rows in enumerate(target.table.read(columns)):
                uris = rows["uri"].filter(pick(rows))
                yield pa.table([uris, np.full(len(uris), number, np.int32)], schema=_PLACES)

        self._scratch.spill("picked", _PLACES, picked())
        for buckets in bucket_groups(self.spool.rows):
            listed = _first_of_each(self.spool.buckets(buckets).select(["uri", "_row"]), target.inputs)
            rows = self._scratch.bucket("picked", *buckets)
            both = listed.join(rows, "uri", join_type="inner", use_threads=False)
            backlog.row_status[both["_row"].to_numpy()] = both["_part"].to_numpy()
        self.backlogs = [backlog]
        return backlog

    def vanished(self) -> pa.Table:
        """The `uri` and `_part` of the last target's rows that have no image."""
        return self._scratch.reader("vanished").read_all()

    def _pending(self) -> NDArray[np.bool_]:
        return np.logical_or.reduce([backlog.row_status != DONE for backlog in self.backlogs])

    def count_pending(self) -> int:
        return int(self._pending().sum())

    def uris(self) -> Iterator[str]:
        """Every listed image."""
        return (uri for batch in self.spool.items() for uri in batch["uri"].to_pylist())

    def new_images(self) -> Iterator[tuple[str, str | None]]:
        """The `uri` and version of each listed image that the first target has no row for."""
        for items in self._items(self.backlogs[0].row_status == NEW):
            yield from zip(items["uri"].to_pylist(), items["source_version"].to_pylist(), strict=True)

    def pending_items(self, rows_each: int) -> Iterator[pa.Table]:
        """The images that some table still lacks, cut into tasks."""
        pending = self._pending()
        tasks = cut_into_tasks(lambda: self._items(pending), rows_each, self._scratch, self.listing.index_containers)
        return map(self.add_columns, tasks)

    def _items(self, wanted: NDArray[np.bool_]) -> Iterator[pa.Table]:
        for batch in self.spool.items():
            yield rows_where(pa.Table.from_batches([batch]), wanted[batch["_row"].to_numpy()])


def _written_rows(backlog: Backlog) -> Iterator[pa.Table]:
    target = backlog.target

    def read(number: int) -> pa.Table:
        return read_written(backlog.parts[number], number, target.inputs, target.stale_before, target.retry_failed)

    for rows in map_ahead(read, range(len(backlog.parts)), THREADS):
        backlog.part_rows.append(len(rows))
        yield rows


def _part_as_text(rows: pa.Table) -> pa.Array:
    return rows["_part"].cast(pa.string())


def _first_of_each(listed: pa.Table, inputs: RowInputs) -> pa.Table:
    first = pc.index_in(listed["uri"], value_set=listed["uri"].combine_chunks()).to_numpy()
    is_first = first == np.arange(len(listed))
    if is_first.all():
        return listed
    check_repeats(listed.filter(~is_first), listed.take(first[~is_first]), inputs)
    return listed.filter(is_first)


def _settle(
    listed: pa.Table, written: pa.Table, backlog: Backlog, first_new: int, comparison: Comparison
) -> tuple[pa.Table, pa.Table]:
    """Fill in the status of one bucket's newly listed images.

    Returns their amendments, and the bucket's written rows that were not listed.
    """
    found = pc.index_in(listed["uri"], value_set=written["uri"].combine_chunks())
    unlisted = np.ones(len(written), np.bool_)
    unlisted[found.drop_null().to_numpy()] = False

    numbers, has_row = listed["_row"].to_numpy(), found.is_valid().to_numpy()
    backlog.row_status[numbers[numbers >= first_new]] = NEW
    to_compare = has_row & (numbers >= first_new)
    if not to_compare.any():
        return backlog.target.inputs.amendments.empty_table(), written.filter(unlisted)
    listed, match = rows_where(listed, to_compare), written.drop_columns("uri").take(found.filter(to_compare))
    due, changed, amendments = comparison.compare(listed, match)
    backlog.mark_due(match.append_column("_row", listed["_row"]), due, changed)
    failed = match["_failed"].to_numpy()
    backlog.failed_before[numbers[to_compare]] = failed
    backlog.failed_earlier += int((failed & ~due).sum())
    return amendments, written.filter(unlisted)
