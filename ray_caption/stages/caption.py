"""The `caption` command."""

import functools
from collections.abc import Sequence
from typing import Any

from ray_caption.artifacts import caption_output
from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.artifacts.recipe import warn_of_upper_bound
from ray_caption.batch.devices import check_precision
from ray_caption.batch.fallback import run_fallback
from ray_caption.batch.indexes import index_containers
from ray_caption.batch.job import list_images, run_job
from ray_caption.batch.moves import check_for_move, move_rows
from ray_caption.captioners.output_update import OutputUpdate
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.exports.sidecars import move_sidecar_roots
from ray_caption.progress import log
from ray_caption.sources.finding import find_sources
from ray_caption.sources.listing import Indexer, Listing
from ray_caption.sources.sampling import Sample
from ray_caption.storage import files, lock


@lists_settings(CaptionSettings)
def caption(input: files.PathLike | Sequence[files.PathLike], output: files.PathLike, **settings: Any) -> BatchRun:
    """Give each image of the input exactly one row in the output. Running it again does only what is left.

    Args:
        input: Folders, globs, images, tar shards, zips, Parquet files, or lists of paths or URLs.
        output: The folder for the Parquet parts. It is made if need be.

    Returns:
        This run's counts, such as `succeeded`, `doubtful` and `failed`. A bad image only gets an error row.

    Raises:
        InputError: A path or a setting is wrong, or the output was begun with another model or other decoding.
        TemporaryError: Storage or the cluster failed. Finished rows are kept, and the same call resumes.
        RayCaptionError: Over `max_failed_share` of the images failed, or part of the input could not be read.
    """
    return run_caption(parse(CaptionSettings, {**settings, "input": input, "output": output}), RayExecutor())


def caption_listing(settings: CaptionSettings, indexer: Indexer) -> Listing:
    if not settings.input:
        raise InputError("There is nothing to caption. Name the images in caption.input.")
    if settings.prune and (settings.limit or settings.split or settings.sample_size):
        raise InputError("`prune` needs the whole input, so it cannot go with `limit`, `split` or a sample.")
    return Listing(
        [source for name in settings.input for source in find_sources(name)],
        indexer,
        output=settings.output and files.resolve(settings.output),
        exclude=settings.exclude,
        split=settings.split,
        limit=settings.limit,
        sample=Sample(settings.sample_size, settings.sample_seed) if settings.sample_size else None,
        check_changes=settings.check_changes,
        urls=settings.urls,
    )


def run_caption(settings: CaptionSettings, executor: Executor) -> BatchRun:
    folder = files.resolve_writable(settings.output or "")
    listing = caption_listing(settings, functools.partial(index_containers, folder, settings.max_bytes, executor.map))
    with ray_scope(), lock.hold(folder) as confirm_lock:
        executor.check_paths([source.path for source in listing.sources], [folder])
        output = OutputUpdate(folder, settings, listing)
        output.claim()
        if settings.moved_from and output.keeps_rows:
            old, new = move_rows(output.table, settings.moved_from, listing.sources, confirm_lock)
            move_sidecar_roots(folder, old, new)
        with list_images(listing, head_start=output.may_start_early) as plan:
            recipe = output.recipe
            work, fallback = output.load_work(listing, plan)
            if output.changes_recipe:
                check_precision(settings.precision, executor.device)

            def after_planning() -> None:
                if not settings.moved_from:
                    check_for_move(plan, listing, settings.prune)
                output.begin()

            confidence = caption_output.confidence_column(output.table.schema)
            run = run_job(
                plan,
                listing,
                [output.target()],
                functools.partial(executor.process_images, work),
                settings,
                run_id=output.run_id,
                confirm_lock=confirm_lock,
                max_pruned_share=settings.max_pruned_share if settings.prune else None,
                after_planning=after_planning,
                count_doubtful=lambda rows: caption_output.count_doubtful(rows[confidence], recipe.min_confidence),
            )
            if fallback:
                redo = functools.partial(executor.process_images, fallback)
                run_fallback(plan, output.table, recipe, redo, settings, run, confirm_lock)
    if run.input_tokens or run.output_tokens:
        log.info("Tokens: %s in, %s out.", f"{run.input_tokens:,}", f"{run.output_tokens:,}")
    caption_output.warn_of_foreign_files(output.table)
    warn_of_upper_bound(recipe)
    return run
