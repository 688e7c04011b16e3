"""The steps of a batch job: list the images, run a model over those that are pending, commit the rows, and close.

`run_caption` and `run_extract` put them in order. Where the model runs is the executor's part.
"""

import math
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.batch_run import BatchRun, FallbackCounts
from ray_caption.artifacts.caption_output import confidence_column, count_doubtful
from ray_caption.batch.circuit_breaker import HANDFUL, CircuitBreaker
from ray_caption.batch.plan import Backlog, Plan
from ray_caption.batch.predictor import INPUT_TOKENS, OUTPUT_TOKENS, PRECISION, ImageWork
from ray_caption.batch.writer import PartWriter
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import Meter, counted, log, meter
from ray_caption.sources.listing import Listing
from ray_caption.storage import files
from ray_caption.storage.tables import ErrorKind

_FRUITLESS_TRIES = 3
_HEAD_START_IMAGES, _HEAD_START_SECONDS = 10_000, 2
"""Work starts early only when the listing has passed both."""


class ImageExecutor(Protocol):
    """The part of an Executor that a batch job uses."""

    def process_images(self, work: ImageWork, plan: Plan) -> Generator[pa.Table, None, None]:
        """Stream result rows for the plan's pending items, in any order. A row may come twice.

        Raises TemporaryError when it is worth calling again.
        """


@contextmanager
def list_images(listing: Listing, head_start: bool = False) -> Iterator[Plan]:
    """With `head_start`, a slow listing is left unfinished, and `Pass.run` works while it goes on."""
    with (
        tempfile.TemporaryDirectory(prefix="ray-caption-", ignore_cleanup_errors=True) as scratch,
        closing((plan := Plan(scratch, listing)).spool),
    ):
        with meter("Listing", None) as shown:
            plan.spool.extend(_HEAD_START_IMAGES if head_start else math.inf, _HEAD_START_SECONDS, shown.update)
        if not plan.listed:
            _warn_of_unreadable(listing)
            _check_listing_outage(listing)
            where = ", ".join(files.join(s.path, s.glob) if s.glob else s.path for s in listing.sources)
            others = f" (skipped: {listing.skipped.describe()})" if listing.skipped.counts else ""
            raise InputError(f"No images were found in {where}{others}.")
        yield plan


def results_until_done(work: ImageWork, plan: Plan, executor: ImageExecutor) -> Generator[pa.Table, None, None]:
    """Execute until nothing is pending. Ray mends most faults itself; this picks up after the rest."""
    fruitless = 0
    while pending := plan.count_pending():
        cause = "Rows went missing."
        try:
            yield from executor.process_images(work, plan)
        except TemporaryError as error:
            cause = str(error)
            log.warning("%s Starting again on what is left.", cause)
        fruitless = fruitless + 1 if plan.count_pending() == pending else 0
        if fruitless == _FRUITLESS_TRIES:
            raise TemporaryError(f"The job makes no progress. {cause}")


class Pass(ABC):
    """One model's way through a plan's pending images. A run has a MainPass, and perhaps a FallbackPass after it.

    The plan's first table is the main one: its failures can stop the pass, and its folder keeps the run's record.
    """

    _title: str
    """Of the progress bar."""

    def __init__(self, work: ImageWork, plan: Plan, record: BatchRun, counts: BatchRun | FallbackCounts) -> None:
        self.record = record
        self._work, self._plan, self._counts = work, plan, counts
        self._folder = plan.backlogs[0].target.table.folder
        self._breaker = CircuitBreaker(work.settings.max_failed_share, plan.backlogs[0])
        self._last_commit = -math.inf

    @abstractmethod
    def _add_rows(self, block: pa.Table) -> pa.Table:
        """Hold a block's rows until the next commit. Returns those that had not come before."""

    @abstractmethod
    def _write_rows(self) -> None:
        """Store the rows that are held."""

    def run(self, executor: ImageExecutor) -> None:
        """Process every pending image, and commit along the way. Whatever stops it, the finished rows are kept."""
        self._commit()
        with self._committing_on_error(), meter(self._title, self._counts.planned) as shown:
            shown.poll = lambda: self._breaker.handled + self._plan.count_under_way()
            self._process_pending(executor, shown)
            while not self._plan.spool.is_whole:
                self._commit()  # The wait for the next stretch of the listing may be long.
                self._plan.grow()
                _count_listed_images(self.record, self._plan)
                shown.total = self.record.planned
                self._process_pending(executor, shown)
        self._commit()

    def _process_pending(self, executor: ImageExecutor, shown: Meter) -> None:
        with closing(results_until_done(self._work, self._plan, executor)) as results:
            for block in results:
                self._plan.spool.list_ahead()  # No sooner, as workers that start beside the driver need its cores.
                _count_tokens(self.record, block)
                self._breaker.add(self._add_rows(block))
                self._show_progress(shown)
                self._breaker.check()
                if time.monotonic() - self._last_commit >= self._work.settings.commit_seconds:
                    self._commit()

    def _show_progress(self, shown: Meter) -> None:
        note = counted(self._breaker.kinds.total(), "error") + (", still listing" if self.record.still_listing else "")
        shown.update(max(self._breaker.handled, shown.done), note)
        self._counts.images_per_second = shown.rate()

    def _commit(self) -> None:
        """The rows come first, so the record never counts one that is not stored."""
        self._write_rows()
        self._counts.succeeded, self._counts.failures = self._breaker.succeeded, dict(self._breaker.kinds)
        self.record.save_in(self._folder)
        self._last_commit = time.monotonic()

    @contextmanager
    def _committing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.record.state = "stopped"
            self.record.note_cause(error)
            with suppress(OSError):  # A second error must not hide the first.
                self._commit()
            raise


class MainPass(Pass):
    """Gives each pending image its row, in every table that the plan was compared with. It begins the run's record.

    With `min_confidence`, it counts the captions below that as doubtful.
    """

    _title = "Working"

    def __init__(
        self,
        work: ImageWork,
        plan: Plan,
        run_id: str,
        confirm_lock: Callable[[], None],
        min_confidence: float | None = None,
    ) -> None:
        record = BatchRun(run_id=run_id, partial=bool(plan.listing.limit or plan.listing.sample))
        _count_listed_images(record, plan)
        super().__init__(work, plan, record, counts=record)
        self._writers = [PartWriter(backlog, run_id, confirm_lock) for backlog in plan.backlogs]
        self._min_confidence = min_confidence

    def _add_rows(self, block: pa.Table) -> pa.Table:
        self.record.precision = block[PRECISION][0].as_py()
        new_rows = max((writer.add(block) for writer in self._writers), key=len)
        if self._min_confidence is not None:
            confidences = new_rows[confidence_column(self._plan.backlogs[0].target.table.schema)]
            self.record.doubtful += count_doubtful(confidences, self._min_confidence)
        return new_rows

    def _write_rows(self) -> None:
        for writer in self._writers:
            writer.commit()
            writer.amend()

    def close(self, max_pruned_share: float | None = None) -> None:
        """Record how the run ended, and raise if it fell short.

        With `max_pruned_share`, a run that succeeds also removes the rows of vanished images.
        """
        record, backlog, writer = self.record, self._plan.backlogs[0], self._writers[0]
        record.state = "incomplete" if self._plan.listing.unreadable else "finished"
        try:
            writer.remove(pa.concat_tables(backlog.mended_containers))
            self._check_succeeded()
            if max_pruned_share is not None and record.vanished:
                _check_pruning(backlog, max_pruned_share)
                writer.remove(self._plan.vanished())
                record.pruned = record.vanished
        except BaseException as error:
            record.note_cause(error)
            raise
        finally:
            record.save_in(self._folder)
            _summarise(record, self._plan, prune=max_pruned_share is not None)

    def _check_succeeded(self) -> None:
        listing = self._plan.listing
        _check_listing_outage(listing)
        self._breaker.check_at_end(self.record)
        if self._writers[0].awaits_first_success:
            raise RayCaptionError("No image could be captioned, so the output's earlier rows stay.")
        if listing.unreadable:
            raise RayCaptionError(
                f"The rest is done, but {counted(self.record.unreadable, 'path')} could not be read, such as "
                f"{listing.unreadable[0][0]}. Mend that and run it again, or leave it out with `exclude`."
            )


def _count_listed_images(run: BatchRun, plan: Plan) -> None:
    """Bring the run's counts up to the listing, before any work on its new images."""
    backlog, listing, skipped = plan.backlogs[0], plan.listing, plan.listing.skipped.counts
    run.listed, run.still_listing = plan.listed, not plan.spool.is_whole
    run.planned += plan.count_pending()
    run.failed_earlier, run.unreadable = backlog.failed_earlier, len(listing.unreadable)
    run.updated, run.unchecked = backlog.edited, backlog.unchecked.total()
    run.skipped, run.skipped_by_reason = skipped.total(), dict(skipped)
    if not (listing.unreadable or listing.limit or listing.split or listing.sample):
        run.vanished = backlog.vanished


def _count_tokens(run: BatchRun, block: pa.Table) -> None:
    if INPUT_TOKENS in block.column_names:
        run.input_tokens += pc.sum(block[INPUT_TOKENS], min_count=0).as_py()
        run.output_tokens += pc.sum(block[OUTPUT_TOKENS], min_count=0).as_py()


def _check_pruning(backlog: Backlog, max_share: float) -> None:
    if backlog.vanished > max(HANDFUL, max_share * backlog.covered):
        raise InputError(
            f"{backlog.vanished:,} of {backlog.covered:,} rows would be pruned, which looks like an unmounted folder "
            "or a cut list, so none was. If those images are really gone, use `max_pruned_share=1`."
        )


def _check_listing_outage(listing: Listing) -> None:
    if any(isinstance(error, ConnectionError) for _, error in listing.unreadable):
        raise TemporaryError("Part of the input could not be listed, for a reason that may pass. Run it again.")


def _warn_of_unreadable(listing: Listing) -> None:
    for path, error in listing.unreadable[:10]:
        log.warning("could not read %s: %s", path, getattr(error, "strerror", None) or error)
    if len(listing.unreadable) > 10:
        log.warning("could not read %s more", f"{len(listing.unreadable) - 10:,}")


def _summarise(run: BatchRun, plan: Plan, prune: bool) -> None:
    listing = plan.listing
    _warn_of_unreadable(listing)
    if prune and listing.unreadable:
        log.warning("nothing was pruned, because the listing is not complete")
    if run.failures.get(ErrorKind.PRIVATE_URL):
        log.warning(
            "URLs with a private address were not fetched; if you trust the list, use `allow_private_urls=True`"
        )
    for reason, count in plan.backlogs[0].unchecked.items():
        log.info("The photos of %s were not checked for changes: %s.", counted(count, "row"), reason)
    if run.skipped:
        log.info("Skipped: %s", listing.skipped.describe())
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(run.failures.items()))
    already = run.listed - run.planned - run.failed_earlier
    parts = [
        (True, f"{run.succeeded:,} done" + (f" ({run.doubtful:,} doubtful)" if run.doubtful else "")),
        (run.failed, f"{run.failed:,} failed ({kinds})"),
        (already, f"{already:,} there already"),
        (run.updated, f"{run.updated:,} updated from the list"),
        (run.unchecked, f"{run.unchecked:,} not checked for changes"),
        (run.failed_earlier, f"{run.failed_earlier:,} failed earlier (`retry_failed=True` tries again)"),
        (run.unreadable, f"{counted(run.unreadable, 'path')} not listed"),
        (plan.repeated, f"{plan.repeated:,} named twice"),
        (run.skipped, f"{run.skipped:,} skipped"),
        (run.vanished, f"{run.vanished:,} vanished{' and pruned' if run.pruned else ''}"),
    ]
    log.info("Run %s: %s.", run.run_id, ", ".join(text for shown, text in parts if shown))
