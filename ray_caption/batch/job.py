"""One run of a batch job, from the listing to the last commit. How the images are processed is the caller's part."""

import math
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.batch.circuit_breaker import HANDFUL, CircuitBreaker
from ray_caption.batch.plan import Backlog, Plan, Target
from ray_caption.batch.predictor import INPUT_TOKENS, OUTPUT_TOKENS, PRECISION
from ray_caption.batch.writer import PartWriter
from ray_caption.config.settings import BatchSettings
from ray_caption.errors import InputError, RayCaptionError, TemporaryError
from ray_caption.progress import counted, log, meter
from ray_caption.sources.listing import Listing
from ray_caption.storage import files
from ray_caption.storage.tables import ErrorKind

ProcessImages = Callable[[Plan], Generator[pa.Table, None, None]]
"""Yields result rows for a plan's pending items. Raises TemporaryError when it is worth calling again."""

_FRUITLESS_PASSES = 3
_HEAD_START_IMAGES, _HEAD_START_SECONDS = 10_000, 2
"""Work starts early only when the listing has passed both."""


@contextmanager
def list_images(listing: Listing, head_start: bool = False) -> Iterator[Plan]:
    """With `head_start`, a slow listing is left unfinished, and `run_job` works while it goes on."""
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


def run_job(
    plan: Plan,
    listing: Listing,
    targets: Sequence[Target],
    execute: ProcessImages,
    settings: BatchSettings,
    *,
    run_id: str,
    confirm_lock: Callable[[], None],
    max_pruned_share: float | None = None,
    after_planning: Callable[[], None] = lambda: None,
    count_doubtful: Callable[[pa.Table], int] = lambda rows: 0,
) -> BatchRun:
    """Bring the targets up to date. The first is the main one: it keeps the run's record.

    With `max_pruned_share`, a run that succeeds also removes the rows of vanished images.
    """
    backlogs = [plan.compare(target) for target in targets]
    writers = [PartWriter(backlog, run_id, confirm_lock) for backlog in backlogs]
    after_planning()
    folder = targets[0].table.folder
    run = BatchRun(run_id=run_id, partial=bool(listing.limit or listing.sample))
    _note_stretch(run, plan, listing)
    breaker = CircuitBreaker(settings.max_failed_share, backlogs[0])

    def commit() -> None:
        for writer in writers:
            writer.commit()
        run.succeeded, run.failures = breaker.succeeded, dict(breaker.kinds)
        run.save_in(folder)

    def results_while_listing() -> Generator[pa.Table, None, None]:
        while not plan.spool.is_whole:
            with closing(results_until_done(plan, execute)) as results:
                for block in results:
                    plan.spool.list_ahead()  # No sooner, as workers that start beside the driver need its cores.
                    yield block
            commit()  # The wait for the next stretch may be long.
            plan.grow()
            _note_stretch(run, plan, listing)
            shown.total = run.planned
        yield from results_until_done(plan, execute)

    commit()
    handled = 0
    try:
        with meter("Working", run.planned) as shown, closing(results_while_listing()) as results:
            shown.poll = lambda: handled + plan.count_under_way()
            last_commit = time.monotonic()
            for block in results:
                count_tokens(run, block)
                run.precision = block[PRECISION][0].as_py()
                new_rows = max((writer.add(block) for writer in writers), key=len)
                breaker.add(new_rows)
                run.doubtful += count_doubtful(new_rows)
                note = counted(breaker.kinds.total(), "error") + (", still listing" if run.still_listing else "")
                handled = breaker.succeeded + breaker.kinds.total()
                shown.update(max(handled, shown.done), note)
                run.images_per_second = shown.rate()
                breaker.check()
                if time.monotonic() - last_commit >= settings.commit_seconds:
                    commit()
                    last_commit = time.monotonic()
    except BaseException as error:
        run.state = "stopped"
        run.note_cause(error)
        with suppress(OSError):  # Keep what is finished, without hiding the first error behind a second.
            commit()
        raise
    commit()
    run.state = "incomplete" if listing.unreadable else "finished"
    try:
        writers[0].remove(pa.concat_tables(plan.backlogs[0].mended_containers))
        _check_listing_outage(listing)
        breaker.check_at_end(run)
        if writers[0].holds_back:
            raise RayCaptionError("No image could be captioned, so the output's earlier rows stay.")
        if listing.unreadable:
            raise RayCaptionError(
                f"The rest is done, but {counted(run.unreadable, 'path')} could not be read, such as "
                f"{listing.unreadable[0][0]}. Mend that and run it again, or leave it out with `exclude`."
            )
        if max_pruned_share is not None and run.vanished:
            _check_pruning(plan.backlogs[0], max_pruned_share)
            writers[0].remove(plan.vanished())
            run.pruned = run.vanished
    except BaseException as error:
        run.note_cause(error)
        raise
    finally:
        run.save_in(folder)
        _summarise(run, plan, listing, prune=max_pruned_share is not None)
    return run


def _note_stretch(run: BatchRun, plan: Plan, listing: Listing) -> None:
    """Bring the run's counts up to the listing, before any work on its new images."""
    backlog, skipped = plan.backlogs[0], listing.skipped.counts
    run.listed, run.still_listing = plan.listed, not plan.spool.is_whole
    run.planned += plan.count_pending()
    run.failed_earlier, run.unreadable = backlog.failed_earlier, len(listing.unreadable)
    run.skipped, run.skipped_by_reason = skipped.total(), dict(skipped)
    if not (listing.unreadable or listing.limit or listing.split or listing.sample):
        run.vanished = backlog.vanished


def count_tokens(run: BatchRun, block: pa.Table) -> None:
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


def results_until_done(plan: Plan, execute: ProcessImages) -> Generator[pa.Table, None, None]:
    """Execute until nothing is pending. Ray mends most faults itself; this picks up after the rest."""
    fruitless = 0
    while pending := plan.count_pending():
        cause = "Rows went missing."
        try:
            yield from execute(plan)
        except TemporaryError as error:
            cause = str(error)
            log.warning("%s Starting again on what is left.", cause)
        fruitless = fruitless + 1 if plan.count_pending() == pending else 0
        if fruitless == _FRUITLESS_PASSES:
            raise TemporaryError(f"The job makes no progress. {cause}")


def _warn_of_unreadable(listing: Listing) -> None:
    for path, error in listing.unreadable[:10]:
        log.warning("could not read %s: %s", path, getattr(error, "strerror", None) or error)
    if len(listing.unreadable) > 10:
        log.warning("could not read %s more", f"{len(listing.unreadable) - 10:,}")


def _summarise(run: BatchRun, plan: Plan, listing: Listing, prune: bool) -> None:
    _warn_of_unreadable(listing)
    if prune and listing.unreadable:
        log.warning("nothing was pruned, because the listing is not complete")
    if run.failures.get(ErrorKind.PRIVATE_URL):
        log.warning(
            "URLs with a private address were not fetched; if you trust the list, use `allow_private_urls=True`"
        )
    if listing.unchecked and run.planned < run.listed:
        log.info(
            "%s entries of the list were not checked for changes; `check_changes=True` does that",
            f"{listing.unchecked:,}",
        )
    if run.skipped:
        log.info("Skipped: %s", listing.skipped.describe())
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(run.failures.items()))
    already = run.listed - run.planned - run.failed_earlier
    parts = [
        (True, f"{run.succeeded:,} done" + (f" ({run.doubtful:,} doubtful)" if run.doubtful else "")),
        (run.failed, f"{run.failed:,} failed ({kinds})"),
        (already, f"{already:,} there already"),
        (run.failed_earlier, f"{run.failed_earlier:,} failed earlier (`retry_failed=True` tries again)"),
        (run.unreadable, f"{counted(run.unreadable, 'path')} not listed"),
        (plan.repeated, f"{plan.repeated:,} named twice"),
        (run.skipped, f"{run.skipped:,} skipped"),
        (run.vanished, f"{run.vanished:,} vanished{' and pruned' if run.pruned else ''}"),
    ]
    log.info("Run %s: %s.", run.run_id, ", ".join(text for shown, text in parts if shown))
