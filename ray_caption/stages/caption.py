"""The `caption` command."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.artifacts.caption_output import add_columns_to_parts, open_output, warn_of_foreign_files
from ray_caption.artifacts.correcting import warn_of_changed_photos, write_into_parts
from ray_caption.artifacts.corrections import CaptionTable
from ray_caption.artifacts.exported_files import ExportedFiles
from ray_caption.artifacts.journal import Journal
from ray_caption.artifacts.recipe import Recipe, warn_of_upper_bound
from ray_caption.artifacts.url_migration import respell_urls
from ray_caption.batch.devices import check_precision
from ray_caption.batch.fallback import FallbackPass
from ray_caption.batch.indexes import index_containers
from ray_caption.batch.job import MainPass, list_images
from ray_caption.batch.moves import check_for_move, move_rows
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import PredictorSpec
from ray_caption.batch.staleness import RowInputs
from ray_caption.captioners.output_update import CaptionWork, OldRows, OutputUpdate, decide_update
from ray_caption.captioners.trained import TrainedCaptioner
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.exports.sidecar_places import move_sidecar_roots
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
        [source for name in settings.input for source in find_sources(name, settings.image_column)],
        indexer,
        output=settings.output and files.resolve(settings.output),
        is_exported=ExportedFiles(),
        exclude=settings.exclude,
        split=settings.split,
        limit=settings.limit,
        sample=Sample(settings.sample_size, settings.sample_seed) if settings.sample_size else None,
        check_changes=settings.check_changes,
        urls=settings.urls,
    )


def run_caption(settings: CaptionSettings, executor: Executor) -> BatchRun:
    """A whole job: open the output, list the input, plan what is left, run the models and commit, then close."""
    folder = files.resolve_writable(settings.output or "")
    listing = caption_listing(settings, functools.partial(index_containers, folder, settings.max_bytes, executor.map))
    with ray_scope(), lock.hold(folder) as confirm_lock:
        executor.check_paths([source.path for source in listing.sources], [folder])
        update = _open_output(folder, settings, listing, confirm_lock)
        # A list that gives one photo two prompts must be refused before any caption is paid for.
        waits_for_listing = update.needs_whole_listing or any(each.prompt_columns for each in update.recipe.choices)
        with list_images(listing, head_start=not waits_for_listing) as plan:
            work = _plan_work(update, plan, executor)
            _adapt_output(update, work.table, confirm_lock)

            main = MainPass(work.first, plan, update.run_id, confirm_lock, update.recipe.min_confidence)
            main.run(executor)
            main.close(settings.max_pruned_share if settings.prune else None)

            if work.fallback:
                fallback = FallbackPass(work.fallback, plan, main.record, confirm_lock, update.recipe)
                fallback.run(executor)
                fallback.close()
    _take_in_corrections(folder)
    _log_last_notes(main.record, update)
    return main.record


def _open_output(
    folder: str, settings: CaptionSettings, listing: Listing, confirm_lock: Callable[[], None]
) -> OutputUpdate:
    update = decide_update(folder, settings, listing)
    if update.old_rows is OldRows.NONE:
        update.save_recipe()  # At once, so that a rerun knows its model even after a kill while listing.
    if update.keeps_earlier_uris:
        respell_urls(update.table, listing.sources, confirm_lock)
    if update.old_rows is OldRows.KEPT and settings.moved_from:
        old, new = move_rows(
            update.table, settings.moved_from, listing.sources, update.run_id, update.recipe.stale_before, confirm_lock
        )
        move_sidecar_roots(folder, old, new)
    return update


def _plan_work(update: OutputUpdate, plan: Plan, executor: Executor) -> CaptionWork:
    """Load the models, and find the images that lack a row. This is the last step that can refuse the run."""
    work = update.load_work(plan)
    if update.changes_recipe:
        check_precision(update.settings.precision, executor.device)
    compare_with_output(plan, work, update.recipe)
    if not update.settings.moved_from:
        check_for_move(plan, update.settings.prune)
    return work


def compare_with_output(
    plan: Plan, work: CaptionWork, recipe: Recipe, new_uris: Mapping[str, str | None] | None = None
) -> None:
    """Tell the plan all that goes into a row, so that it finds the stale ones."""
    asked_of_fallback = recipe.fallback.prompt_columns if recipe.fallback else []
    inputs = RowInputs(
        list_columns=list(plan.listing.extras),
        has_other_sources=any(source.kind != "list" for source in plan.listing.sources),
        prompt_columns=recipe.prompt_columns,
        fallback_prompt_columns=[name for name in asked_of_fallback if name in plan.listing.extras.names],
        fallback_id=recipe.fallback.model_id if recipe.fallback else None,
        given_topics=_given_topics(work.first.model),
        follows_content=True,
        new_uris=new_uris,
    )
    plan.compare(replace(work.target, inputs=inputs))


def _given_topics(captioner: PredictorSpec) -> Callable[[str], str] | None:
    """Only those that reach a decoder count: the first few that are in its vocabulary."""
    if not isinstance(captioner, TrainedCaptioner) or captioner.given_topics is None:
        return None
    given, vocabulary = captioner.given_topics, set(captioner.models[0].description.vocabulary)
    most = max(model.description.settings.topics for model in captioner.models)
    return lambda uri: " ".join([word for word in given.of(uri) if word in vocabulary][:most])


def _adapt_output(update: OutputUpdate, table: CaptionTable, confirm_lock: Callable[[], None]) -> None:
    """An output that keeps its rows takes on this run's columns and recipe."""
    if update.old_rows is not OldRows.KEPT:
        return
    if table.schema.names != update.table.schema.names:
        add_columns_to_parts(table, confirm_lock)
    if update.recipe != update.old_recipe:
        update.save_recipe()


def _take_in_corrections(folder: str) -> None:
    """Whoever made one while the job had the lock could not write it into the parts."""
    journal = Journal(folder)
    if journal.latest("correction"):
        write_into_parts(folder, journal)
        warn_of_changed_photos(open_output(folder, journal)[0])


def _log_last_notes(run: BatchRun, update: OutputUpdate) -> None:
    if run.input_tokens or run.output_tokens:
        log.info("Tokens: %s in, %s out.", f"{run.input_tokens:,}", f"{run.output_tokens:,}")
    warn_of_foreign_files(update.table)
    warn_of_upper_bound(update.recipe)
