"""Making a correction, and writing corrections into the parts, for readers other than ours."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import pyarrow as pa

from ray_caption.artifacts.batch_run import run_ids
from ray_caption.artifacts.caption_output import add_columns_to_parts, open_stored, with_origin
from ray_caption.artifacts.corrections import PHOTO_CHANGED, CaptionTable, model_column_names
from ray_caption.artifacts.journal import Entry, Journal
from ray_caption.artifacts.provenance import read_notes
from ray_caption.progress import counted, log
from ray_caption.storage import files, lock
from ray_caption.storage.tables import CHECKSUM


def corrections_of(part: str, rows: pa.Table, captions: Sequence[str | None]) -> list[Entry]:
    """For some rows of a part, each with its `uri` and `source_version`. A caption of None undoes a correction."""
    columns = [rows["uri"], rows["source_version"], read_notes(part, rows["uri"])[CHECKSUM]]
    run = max(run_ids(files.parent(part)), default="")
    return [
        Entry("correction", uri, caption, version, checksum, run)
        for caption, uri, version, checksum in zip(captions, *(column.to_pylist() for column in columns), strict=True)
    ]


def write_into_parts(folder: str, journal: Journal, only: Sequence[str] | None = None) -> bool:
    """Bring the parts, or `only` these, up to the journal. False if a job has the output: it does this when it ends."""
    journal.refresh()
    while corrections := journal.latest("correction"):
        with ExitStack() as stack:
            try:
                if lock.is_held(folder):
                    return False
                confirm_lock = stack.enter_context(lock.hold(folder, briefly=True))
            except lock.InUseError:
                return False
            _write(open_stored(folder, journal)[0], only, confirm_lock)
        # Whoever added one meanwhile found the output locked, and left it to us.
        if not journal.refresh() or journal.latest("correction") == corrections:
            break
        only = None
    return True


def _write(stored: CaptionTable, only: Sequence[str] | None, confirm_lock: Callable[[], None]) -> None:
    table = with_origin(stored)
    if table.schema != stored.schema:
        add_columns_to_parts(table, confirm_lock)
    for part in table.parts():
        if only is None or part in only:
            rows = table.read_stored(part, ["uri", "source_version", *table.affected_columns])
            if not table.corrected(part, rows).equals(rows):
                confirm_lock()
                table.write_part(part, table.read_stored(part, table.schema.names))


def warn_of_changed_photos(table: CaptionTable) -> None:
    """Tell of corrections that may no longer fit their photos, and of those that have no row."""
    column = model_column_names(table.schema).get(PHOTO_CHANGED.name)
    changed, rowless = [], {uri for uri, entry in table.corrections.items() if entry.caption is not None}
    for rows in table.read(["uri", column]) if column else []:
        changed += rows["uri"].filter(rows[column]).to_pylist()
        rowless.difference_update(rows["uri"].to_pylist())
    if changed:
        count = counted(len(changed), "correction")
        log.warning("kept %s whose photo has changed since, such as %s; see the column %s", count, changed[0], column)
    if rowless:
        count = counted(len(rowless), "correction")
        log.info("Kept %s whose photo has no row now, such as %s.", count, min(rowless))
