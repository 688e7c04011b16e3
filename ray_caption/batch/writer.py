"""The one writer of `extract` and `caption`.

It runs in the driver, under the folder's lock. Tasks only return rows or stage parts, so however often Ray retries one,
and whatever outlives a killed job, nothing else changes the table. Each change is one atomic replacement of one part.
"""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.provenance import (
    GIVEN_TOPICS,
    NOTED,
    forget_notes,
    note_swap,
    notes_folder,
    save_notes,
    without_uris,
)
from ray_caption.batch.plan import DONE, NEW, Backlog
from ray_caption.batch.staging import STAGED
from ray_caption.storage import files
from ray_caption.storage.tables import CHECKSUM, STAMP, TRANSIENT_ERRORS, ErrorKind, conform, read_parquet, rows_where

_NOT_THE_IMAGES_FAULT = [*TRANSIENT_ERRORS.to_pylist(), ErrorKind.MISSING.value, ErrorKind.DENIED.value]
_MOVES_AT_ONCE = 64  # S3 takes a second or so to copy a part.
_SECONDS_A_CONFIRMATION_HOLDS = 1


class PartWriter:
    """Commits result rows to one table, each planned row once."""

    def __init__(self, backlog: Backlog, run_id: str, confirm_lock: Callable[[], None]) -> None:
        self._backlog, self._table, self._run_id = backlog, backlog.target.table, run_id
        self._confirm_lock = confirm_lock
        self._held_schema = pa.schema([*self._table.schema, *NOTED, ("_changed", pa.bool_())])
        self._part_numbers = itertools.count()
        self._part_number = next(self._part_numbers)
        # The newest part is rewritten at each commit until it is full: frequent commits, yet no small files.
        self._open_part = self._held_schema.empty_table()
        self._open_part_changed = False
        self._replacements: dict[int, list[pa.Table]] = defaultdict(list)
        self._held_replacements = 0
        self._carried_over: set[str] = set()
        self._delete_old_rows = backlog.target.delete_old_rows
        self._part_to_fill = _part_to_fill(backlog)
        self._mover = ThreadPoolExecutor(_MOVES_AT_ONCE)
        self._moves: deque[Future[None]] = deque()
        self._confirmed = -math.inf

    def add(self, block: pa.Table) -> pa.Table:
        """Take the rows that the table still lacks, and return them. A row that comes twice is dropped."""
        rows = block["_row"].to_numpy()
        row_status = self._backlog.row_status[rows]
        staged = block[STAGED][0].as_py() if STAGED in block.column_names else None
        if (row_status == DONE).all():
            return block.slice(0, 0)
        if staged and files.is_under(staged, self._table.folder):
            if (row_status == NEW).all():
                self._publish(staged, block)
                self._backlog.row_status[rows] = DONE
                return block
            # Some rows came before, or replace older ones. Only such a part passes through the driver.
            unstored = block.select([name for name in ("_row", STAMP, CHECKSUM) if name in block.column_names])
            block = read_parquet(staged).drop_columns("run_id")
            block = pa.table([*block.columns, *unstored.columns], [*block.column_names, *unstored.column_names])
        self._backlog.row_status[rows] = DONE
        stamped = block.append_column("_changed", pa.array(self._backlog.changed[rows]))
        stamped = stamped.append_column(GIVEN_TOPICS, self._backlog.target.inputs.topics_of(block["uri"]))
        for name, value in {"run_id": self._run_id, **self._backlog.target.stamp}.items():
            stamped = stamped.append_column(name, pa.repeat(value, len(block)))
        renewed = {*stamped.column_names, *self._backlog.target.model_columns}
        self._carried_over = set(self._table.schema.names) - renewed
        stamped = conform(stamped, self._held_schema)

        if self._delete_old_rows and stamped["error"].null_count:
            self._confirm_lock()
            self._delete_old_rows()
            files.delete_folder(notes_folder(self._table.folder))
            self._delete_old_rows = None
        if (row_status == NEW).any():
            self._open_part = pa.concat_tables([self._open_part, rows_where(stamped, row_status == NEW)])
            self._open_part_changed = True
        replaces = row_status >= 0  # The status is then the number of the part that has the old row.
        for part in np.unique(row_status[replaces]):
            self._replacements[part].append(stamped.filter(row_status == part))
        self._held_replacements += int(replaces.sum())

        if max(len(self._open_part), self._held_replacements) >= self._table.rows_per_part:
            self.commit()
        return rows_where(block, row_status != DONE)

    @property
    def awaits_first_success(self) -> bool:
        """The table is being overwritten, and its old rows stay until a new image has succeeded."""
        return self._delete_old_rows is not None

    def commit(self) -> None:
        """Write all that has been added, unless the writer `awaits_first_success`."""
        if self.awaits_first_success:
            return
        if self._open_part_changed and self._part_to_fill is not None:
            filled = pa.concat_tables([self._read(self._part_to_fill), self._open_part])
            self._rewrite(self._part_to_fill, filled, new_rows=self._open_part)
            self._open_part, self._open_part_changed = self._held_schema.empty_table(), False
            self._part_to_fill = self._part_to_fill if len(filled) < self._table.rows_per_part else None
        if self._open_part_changed:
            self._write(self._table.part_path(self._run_id, self._part_number), self._open_part, self._open_part)
            self._open_part_changed = False
            if len(self._open_part) >= self._table.rows_per_part:
                self._part_number = next(self._part_numbers)
                self._open_part = self._held_schema.empty_table()
        for part in list(self._replacements):
            self._replace(part, pa.concat_tables(self._replacements[part]))
            del self._replacements[part]
        self._held_replacements = 0
        while self._moves:
            self._moves.popleft().result()

    def amend(self) -> None:
        """Bring the rows that keep their captions up to date with the listing so far."""
        for amendments in self._backlog.amendments:
            for part, rows in _by_part(amendments):
                edits = rows.filter(pc.or_(rows["_edited"], rows["_touched"]))
                if len(edits):
                    self._rewrite(part, self._amended(self._read(part), edits))
                self._confirm_lock()
                save_notes(self._backlog.parts[part], rows)

    def remove(self, rows: pa.Table) -> None:
        """Remove rows, given by `uri` and `_part`."""
        for part, gone in _by_part(rows):
            self._rewrite(part, without_uris(self._read(part), gone["uri"]))
            forget_notes(self._backlog.parts[part], gone["uri"])

    def _amended(self, old: pa.Table, edits: pa.Table) -> pa.Table:
        """An edited row gets this run's id, so that an export of the latest changes has it."""
        places = pc.index_in(edits["uri"], value_set=old["uri"].combine_chunks()).to_numpy()
        new = old.take(places)
        copied = ["source_version", *(column.name for column in self._backlog.target.inputs.list_columns)]
        values = {name: edits[name] for name in copied}
        values["run_id"] = pc.if_else(edits["_edited"], self._run_id, new["run_id"])
        new = pa.table([values.get(name, new[name]) for name in old.column_names], schema=old.schema)
        order = np.arange(len(old))
        order[places] = len(old) + np.arange(len(new))
        return pa.concat_tables([old, new]).take(order)

    def _publish(self, staged: str, rows: pa.Table) -> None:
        if len(self._moves) == _MOVES_AT_ONCE:
            self._moves.popleft().result()
        # On S3 each confirmation is a request, and many GPUs stage dozens of parts a second.
        if time.monotonic() - self._confirmed >= _SECONDS_A_CONFIRMATION_HOLDS:
            self._confirm_lock()
            self._confirmed = time.monotonic()
        path = self._table.part_path(self._run_id, next(self._part_numbers))

        def move() -> None:
            save_notes(path, rows)
            files.move(staged, path)

        self._moves.append(self._mover.submit(move))

    def _replace(self, part: int, rows: pa.Table) -> None:
        old = self._read(part)
        earlier = old.take(pc.index_in(rows["uri"], value_set=old["uri"].combine_chunks()))
        # A list's columns outlive a later run whose input lacks them, and a model's outlive a fallback that does.
        for name in self._carried_over:
            rows = rows.set_column(old.column_names.index(name), name, earlier[name])
        if not self._backlog.target.inputs.follows_content and pc.any(rows["_changed"]).as_py():
            note_swap(self._table.folder, self._run_id)
        # An error replaces a good row only if its inputs have changed, and the image is itself at fault.
        # Otherwise that row stays, and is due again in the next run.
        unchanged = pc.equal(rows["source_version"], earlier["source_version"]).fill_null(True)
        unchanged = pc.and_not(unchanged, rows["_changed"])
        blameless = pc.or_(unchanged, pc.is_in(rows["error_kind"], value_set=pa.array(_NOT_THE_IMAGES_FAULT)))
        spares_good_row = pc.and_(pc.and_(rows["error"].is_valid(), blameless), earlier["error"].is_null())
        rows = rows.filter(pc.invert(spares_good_row))
        self._rewrite(part, pa.concat_tables([without_uris(old, rows["uri"]), rows]), new_rows=rows)

    def _read(self, part: int) -> pa.Table:
        return conform(read_parquet(self._backlog.parts[part]), self._held_schema)

    def _rewrite(self, part: int, rows: pa.Table, new_rows: pa.Table | None = None) -> None:
        self._write(self._backlog.parts[part], rows, new_rows)

    def _write(self, path: str, rows: pa.Table, new_rows: pa.Table | None) -> None:
        self._confirm_lock()
        if new_rows is not None and not self._backlog.is_second_pass:
            save_notes(path, new_rows)
        if len(rows):
            self._table.write_part(path, rows)
        else:
            files.delete(path)


def _part_to_fill(backlog: Backlog) -> int | None:
    """Once there are many small parts, a run fills one. Merging two could not be done in one atomic step."""
    table = backlog.target.table
    small = [part for part, rows in enumerate(backlog.part_rows) if rows < table.rows_per_part]
    return small[-1] if table.max_small_parts and len(small) >= table.max_small_parts else None


def _by_part(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    ordered, start = rows.sort_by("_part"), 0
    for part, count in zip(*np.unique(ordered["_part"].to_numpy(), return_counts=True), strict=True):
        yield int(part), ordered.slice(start, count)
        start += count
