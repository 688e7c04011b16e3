"""`caption --dry-run`."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.artifacts.url_migration import respelled_urls
from ray_caption.batch.first_captions import telling, told_columns
from ray_caption.batch.indexes import index_without_saving
from ray_caption.batch.job import list_images
from ray_caption.batch.plan import DONE, NEW, Plan
from ray_caption.batch.predictor import INPUT_TOKENS, OUTPUT_TOKENS
from ray_caption.captioners.output_update import CaptionWork, OldRows, OutputUpdate, decide_update
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.dry_run import TrialRun, run_trial
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.notebook import ShownAsTable
from ray_caption.progress import log
from ray_caption.stages.caption import caption_listing, compare_with_output
from ray_caption.storage import files
from ray_caption.storage.tables import conform, parquet_bytes

_SAMPLE = {"cpu": 200, "cuda": 3000}
_PROMPTED_SAMPLE = 48


@dataclass
class Estimate(ShownAsTable):
    """What a run of `caption` would do, judged by a sample."""

    listed: int
    """Distinct images in the input."""
    planned: int
    """Those that the run would have to do."""
    min_confidence: float
    tried: int = 0
    failed_share: float = 0
    failures: dict[str, int] = field(default_factory=dict)
    """In the sample, by `error_kind`."""
    doubtful_share: float | None = None
    """Of the first model's captions. None if it gives no confidence."""
    fallback_share: float = 0
    """Of the planned images."""
    hours: float = 0
    storage_bytes: int = 0
    """Of the new rows. An output also keeps a copy of a trained model."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """In the currency of the prices. None if none is given."""
    sample: list[dict[str, Any]] = field(default_factory=list)
    """The `uri`, `caption`, `confidence` and `error` of each image that the first model tried.

    One that the fallback tried too has `fallback_caption` and `fallback_error` as well.
    """


@lists_settings(CaptionSettings)
def estimate(
    input: files.PathLike | Sequence[files.PathLike],
    output: files.PathLike | None = None,
    **settings: Any,
) -> Estimate:
    """Count the input and caption a uniform sample of it, to tell what `caption` would take. It writes nothing.

    Args:
        input: As for `caption`, whose settings it takes too.
        output: If this exists, only what is left to do counts, with that output's model.

    Returns:
        The shares that would fail or be doubtful, the hours, the storage, the cost, and the sample's captions.

    Raises:
        InputError: A path or a setting is wrong, or the output was begun with another model or other decoding.
    """
    return run_estimate(parse(CaptionSettings, {**settings, "input": input, "output": output}), RayExecutor())


def run_estimate(settings: CaptionSettings, executor: Executor) -> Estimate:
    if settings.moved_from:
        raise InputError("A dry run moves no rows, so it cannot go with `moved_from`.")
    started = time.monotonic()
    folder = files.resolve_writable(settings.output) if settings.output else None
    listing = caption_listing(
        settings, functools.partial(index_without_saving, folder, settings.max_bytes, executor.map)
    )
    update = decide_update(folder, settings, listing)
    listing.versions_members = update.old_rows is OldRows.KEPT  # Otherwise only the sample's containers are read.
    with ray_scope(), list_images(listing) as plan:
        executor.check_paths([source.path for source in listing.sources], [])
        work = update.load_work(plan)
        new_uris = respelled_urls(update.table, listing.sources) if update.keeps_earlier_uris else None
        compare_with_output(plan, work, update.recipe, new_uris)
        found = Estimate(plan.listed, plan.count_pending(), update.recipe.min_confidence)
        for path, error in listing.unreadable[:10]:
            log.warning("could not read %s, so the run would end as incomplete: %s", path, error)
        if found.planned:
            _keep_only_a_sample(plan, update, executor)
        found.hours = (time.monotonic() - started) / 3600
        if found.planned:
            _try_models(found, work, plan, update, executor)
    found.cost = _cost(found, settings)
    return found


def _keep_only_a_sample(plan: Plan, update: OutputUpdate, executor: Executor) -> None:
    usual = _PROMPTED_SAMPLE if update.recipe.prompted else _SAMPLE[executor.device()]
    row_status = plan.backlogs[0].row_status
    pending = np.random.default_rng(update.settings.sample_seed).permutation(np.flatnonzero(row_status != DONE))
    row_status[pending[update.settings.dry_run_images or usual :]] = DONE


def _try_models(found: Estimate, work: CaptionWork, plan: Plan, update: OutputUpdate, executor: Executor) -> None:
    """The first model gets the sample, and the fallback gets the doubtful images among it."""
    trial = run_trial(work.first, plan, executor)
    doubtful = _describe_sample(found, trial.rows, work.target.table.schema)
    _add_costs(found, trial, found.planned)
    if found.failed_share > update.settings.max_failed_share:
        first = trial.rows["error"].drop_null()[0].as_py()
        log.warning("most of the sample failed, so the time and the cost mean little. The first error: %s", first)
    if work.fallback and len(doubtful):
        captioned_share = 1 - found.failed_share
        found.fallback_share = min(len(doubtful) / found.tried, update.recipe.max_fallback_share * captioned_share)
        plan.backlogs[0].row_status[doubtful[:_PROMPTED_SAMPLE]] = NEW
        schema = work.target.table.schema
        with telling(plan, [conform(trial.rows, schema)], told_columns(update.recipe, schema)):
            trial = run_trial(work.fallback, plan, executor)
        _add_costs(found, trial, round(found.fallback_share * found.planned))
        redone = {row["uri"]: row for row in trial.rows.select(["uri", "caption", "error"]).to_pylist()}
        for row in found.sample:
            if second := redone.get(row["uri"]):
                row.update(fallback_caption=second["caption"], fallback_error=second["error"])


def _describe_sample(found: Estimate, rows: pa.Table, schema: pa.Schema) -> np.ndarray:
    """Fill in what the first model's rows tell. Returns the listing's numbers of the doubtful ones."""
    confidence = confidence_column(schema)
    stored = conform(rows, schema)
    doubtful = rows["_row"].filter(pc.less(stored[confidence], found.min_confidence)).to_numpy()
    found.tried, found.failures = len(rows), dict(Counter(rows["error_kind"].drop_null().to_pylist()))
    found.failed_share = sum(found.failures.values()) / len(rows)
    if stored[confidence].null_count < len(rows):
        found.doubtful_share = len(doubtful) / rows["error"].null_count
    # A file's headers are the same for one row as for thousands.
    one_row, all_rows = (len(parquet_bytes(schema, [each])) for each in (stored.slice(0, 1), stored))
    found.storage_bytes = one_row + (all_rows - one_row) * (found.planned - 1) // max(len(rows) - 1, 1)
    shown = stored.select(["uri", "caption", confidence, "error"])
    found.sample = shown.rename_columns(["uri", "caption", "confidence", "error"]).to_pylist()
    np.random.default_rng(0).shuffle(found.sample)  # So that its first rows are a fair sample too
    return doubtful


def _add_costs(found: Estimate, trial: TrialRun, images: int) -> None:
    found.hours += trial.seconds_for(images) / 3600
    if INPUT_TOKENS in trial.rows.column_names:
        read, written = (trial.rows[name].fill_null(0).to_numpy().mean() for name in (INPUT_TOKENS, OUTPUT_TOKENS))
        found.input_tokens += round(read * images)
        found.output_tokens += round(written * images)


def _cost(found: Estimate, settings: CaptionSettings) -> float | None:
    items = [
        (settings.price_per_hour, found.hours),
        (settings.price_per_million_input_tokens, found.input_tokens / 1e6),
        (settings.price_per_million_output_tokens, found.output_tokens / 1e6),
    ]
    costs = [price * amount for price, amount in items if price is not None]
    return sum(costs) if costs else None
