"""What is left to do: the listing, less the rows that are already written.

The written rows are the only record of progress, so no checkpoint can disagree with them. Both sides are spilled to
disk in hash buckets and compared a bucket at a time, which keeps memory at a few bytes an image.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_caption.batch.scratch import BUCKETS, Scratch
from ray_caption.batch.spool import Spool
from ray_caption.batch.tasks import cut_into_tasks
from ray_caption.progress import meter
from ray_caption.sources.listing import Listing
from ray_caption.storage.tables import TRANSIENT_ERRORS, PartTable, read_parquet

DONE, NEW = -2, -1
"""An image's status in a table, unless it is the number of the part whose row it is to replace."""

_SAMPLE_PER_BUCKET = 2
_GROWTH = 1.5  # Each stretch costs a comparison and a new pool of workers, so there must be few.
_PICKED = pa.schema([("uri", pa.string()), ("part", pa.int32())])
_WRITTEN = pa.schema(
    [
        ("uri", pa.string()),
        ("source_version", pa.string()),
        ("part", pa.int32()),
        ("redo", pa.bool_()),
        ("failed", pa.bool_()),
    ]
)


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


@dataclass
class Backlog:
    """One target's share of a plan."""

    target: Target
    parts: list[str]
    row_status: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    """For each listed image: DONE, NEW, or an index into `parts`."""
    failed_before: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))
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


class Plan:
    """A run's listing, kept on disk, and which of its images each target still lacks.

    Until its `spool` is whole, it has only the images listed so far, and knows of none that has vanished.
    """

    def __init__(self, scratch: str, listing: Listing) -> None:
        self._scratch, self.listing = Scratch(scratch), listing
        self.spool = Spool(self._scratch, listing)
        self.repeated = 0
        self.backlogs: list[Backlog] = []
        self.count_under_way: Callable[[], int] = lambda: 0
        """Results that the workers have made, and not yet handed over."""

    @property
    def listed(self) -> int:
        """Distinct images, once there has been a comparison."""
        return self.spool.rows - self.repeated

    def compare(self, target: Target) -> Backlog:
        """Set the listing against a table. The table is read only now, however much is listed later."""
        backlog = Backlog(target, [] if target.delete_old_rows else target.table.parts())
        self._scratch.spill(f"written{len(self.backlogs)}", _WRITTEN, _written_rows(backlog))
        self.backlogs.append(backlog)
        self._update(len(self.backlogs) - 1)
        return backlog

    def grow(self, to_the_end: bool = False) -> None:
        """Take in the next stretch of the listing."""
        if to_the_end:
            with meter("Listing", None) as shown:
                self.spool.extend(on_progress=shown.update)
        else:
            self.spool.extend(_GROWTH * self.spool.rows)
        for number in range(len(self.backlogs)):
            self._update(number)

    def _update(self, number: int) -> None:
        """Give the newly listed images their status in one backlog."""
        backlog = self.backlogs[number]
        first_new = len(backlog.row_status)
        backlog.make_room(self.spool.rows)
        self.repeated, backlog.unlisted_sample = 0, []
        with self._scratch.writer("vanished", _WRITTEN) as vanished:
            for bucket in range(BUCKETS):
                listed, written = self.spool.bucket(bucket), self._scratch.bucket(f"written{number}", bucket)
                unique = _first_of_each(listed)
                self.repeated += len(listed) - len(unique)
                unlisted = _settle(unique, written, backlog, first_new)
                sample = unlisted.filter(pc.invert(unlisted["failed"])).slice(0, _SAMPLE_PER_BUCKET).to_pylist()
                backlog.unlisted_sample += [(row["uri"], row["source_version"]) for row in sample]
                if self.spool.is_whole:
                    gone = self._gone(unlisted, backlog)
                    backlog.vanished += len(gone)
                    backlog.covered += len(written) - len(unlisted) + len(gone)
                    vanished.write_table(gone)

    def _gone(self, unlisted: pa.Table, backlog: Backlog) -> pa.Table:
        """The rows whose image should have been listed. Those of mended containers go to the backlog instead."""
        gone = unlisted.filter(pa.array(map(self.listing.covers, unlisted["uri"].to_pylist()), pa.bool_()))
        is_mended = pc.is_in(gone["uri"], value_set=pa.array(self.listing.whole_containers, pa.string()))
        backlog.mended_containers.append(gone.filter(is_mended).select(["uri", "part"]))
        return gone.filter(pc.invert(is_mended))

    def redo_only(self, target: Target, columns: Sequence[str], pick: Callable[[pa.Table], pa.Array]) -> Backlog:
        """Plan anew, for the listed images whose rows `pick` chooses. It is shown these columns of each part."""
        backlog = Backlog(target, target.table.parts())
        backlog.make_room(self.spool.rows)

        def picked() -> Iterator[pa.Table]:
            for number, rows in enumerate(target.table.read(columns)):
                uris = rows["uri"].filter(pick(rows))
                yield pa.table([uris, np.full(len(uris), number, np.int32)], schema=_PICKED)

        self._scratch.spill("picked", _PICKED, picked())
        for bucket in range(BUCKETS):
            listed, rows = _first_of_each(self.spool.bucket(bucket)), self._scratch.bucket("picked", bucket)
            both = listed.join(rows, "uri", join_type="inner", use_threads=False)
            backlog.row_status[both["_row"].to_numpy()] = both["part"].to_numpy()
        self.backlogs = [backlog]
        return backlog

    def vanished(self) -> pa.Table:
        """The `uri` and `part` of the last target's rows that have no image."""
        return self._scratch.reader("vanished").read_all().select(["uri", "part"])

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
        return cut_into_tasks(lambda: self._items(pending), rows_each, self._scratch, self.listing.index_containers)

    def _items(self, wanted: NDArray[np.bool_]) -> Iterator[pa.Table]:
        for batch in self.spool.items():
            yield pa.Table.from_batches([batch.filter(wanted[batch["_row"].to_numpy()])])


def _written_rows(backlog: Backlog) -> Iterator[pa.Table]:
    target = backlog.target
    for number, part in enumerate(backlog.parts):
        rows = read_parquet(part, ["uri", "source_version", "error_kind", "run_id"])
        backlog.part_rows.append(len(rows))
        transient = pc.is_in(rows["error_kind"], value_set=TRANSIENT_ERRORS)
        lasting = pc.and_not(rows["error_kind"].is_valid(), transient)
        redo = pc.or_(transient, pc.less(rows["run_id"], target.stale_before))
        redo = pc.or_(redo, lasting) if target.retry_failed else redo
        columns = [rows["uri"], rows["source_version"], np.full(len(rows), number, np.int32), redo, lasting]
        yield pa.table(columns, schema=_WRITTEN)


def _first_of_each(listed: pa.Table) -> pa.Table:
    first = pc.index_in(listed["uri"], value_set=listed["uri"].combine_chunks()).to_numpy()
    return listed.filter(first == np.arange(len(listed)))


def _settle(listed: pa.Table, written: pa.Table, backlog: Backlog, first_new: int) -> pa.Table:
    """Fill in the status of one bucket's newly listed images. Returns its written rows that were not listed."""
    found = pc.index_in(listed["uri"], value_set=written["uri"].combine_chunks())
    is_new = listed["_row"].to_numpy() >= first_new
    listed, match = listed.filter(is_new), written.drop_columns("uri").take(found.filter(is_new))
    # A listed image without a version was not looked up, and counts as unchanged.
    changed = pc.not_equal(listed["source_version"], match["source_version"].fill_null("")).fill_null(False)
    row_status = pc.if_else(pc.or_(match["redo"], changed), match["part"], DONE).fill_null(NEW).to_numpy()
    rows, failed = listed["_row"].to_numpy(), match["failed"].fill_null(False).to_numpy()
    backlog.row_status[rows], backlog.failed_before[rows] = row_status, failed
    backlog.failed_earlier += int((failed & (row_status == DONE)).sum())
    unlisted = np.ones(len(written), np.bool_)
    unlisted[found.drop_null().to_numpy()] = False
    return written.filter(unlisted)
