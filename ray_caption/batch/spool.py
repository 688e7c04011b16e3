"""A listing, copied to disk a stretch at a time. A plan reads the finished stretches while a thread lists the next."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
import pyarrow as pa

from ray_caption.batch.scratch import Scratch
from ray_caption.sources.listing import Listing
from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage.tables import STAMP


class Spool:
    """The images that have been listed so far. Each has its number in the column `_row`."""

    def __init__(self, scratch: Scratch, listing: Listing) -> None:
        self._scratch, self._listing, self._batches = scratch, listing, iter(listing)
        self.schema = listing.schema.append(pa.field("_row", pa.int64()))
        compared = ["uri", "source_version", STAMP, SIGNED_URL, "_row", *listing.extras.names]
        self._compared = pa.schema(map(self.schema.field, compared))
        self.rows, self.is_whole = 0, False
        self._stretches = 0
        self._has_enough: Callable[[int], bool] = lambda rows: False
        self._ahead: Future[tuple[int, bool]] | None = None

    def extend(
        self, rows: float = math.inf, seconds: float = 0, on_progress: Callable[[int], None] = lambda rows: None
    ) -> None:
        """List for at least so many seconds, and until there are so many rows in all. By default, to the end."""
        deadline = time.monotonic() + seconds

        def has_enough(listed: int) -> bool:
            on_progress(listed)
            return listed >= rows and time.monotonic() >= deadline

        self._has_enough = has_enough
        if self._ahead:
            ahead, self._ahead = self._ahead, None
            self._add(*ahead.result())
        while not self.is_whole and (self._listing.needs_workers or not has_enough(self.rows)):
            self._add(*self._write_stretch(lambda listed: has_enough(listed) and not self._listing.needs_workers))

    def list_ahead(self) -> None:
        """Go on in a thread, until the next `extend`. It leaves containers alone, as the job has the workers then."""
        if self._ahead or self.is_whole:
            return
        ahead: Future[tuple[int, bool]] = Future()

        def write() -> None:
            try:
                ahead.set_result(
                    self._write_stretch(lambda listed: self._has_enough(listed) or self._listing.needs_workers)
                )
            except BaseException as error:
                ahead.set_exception(error)

        self._has_enough, self._ahead = lambda rows: False, ahead
        threading.Thread(target=write, daemon=True).start()  # A pool's thread would hold up Ctrl-C.

    def close(self) -> None:
        self._has_enough = lambda rows: True

    def items(self) -> Iterator[pa.RecordBatch]:
        for stretch in range(self._stretches):
            yield from self._scratch.reader(f"items{stretch}")

    def buckets(self, numbers: range) -> pa.Table:
        """Their images, with the columns that a plan compares. Those of one `uri` are in the listing's order."""
        names = (f"listed{stretch}" for stretch in range(self._stretches))
        return pa.concat_tables(self._scratch.bucket(name, *numbers) for name in names)

    def _add(self, rows: int, is_whole: bool) -> None:
        self.rows, self.is_whole = rows, is_whole
        self._stretches += 1

    def _write_stretch(self, should_stop: Callable[[int], bool]) -> tuple[int, bool]:
        """Returns the rows in all, and whether the listing has ended."""
        rows, is_whole = self.rows, False

        def numbered(items: pa.ipc.RecordBatchStreamWriter) -> Iterator[pa.Table]:
            nonlocal rows, is_whole
            for batch in self._batches:
                batch = batch.append_column("_row", pa.array(np.arange(rows, rows + len(batch))))
                items.write_table(batch)
                rows += len(batch)
                yield batch.select(self._compared.names)
                if should_stop(rows):
                    return
            is_whole = True

        with self._scratch.writer(f"items{self._stretches}", self.schema) as items:
            self._scratch.spill(f"listed{self._stretches}", self._compared, numbered(items))
        return rows, is_whole
