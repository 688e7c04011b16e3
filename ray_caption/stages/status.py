"""The `status` command. It takes no lock and starts no Ray, so it is safe beside a running job."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.batch_run import BatchRun, last_run
from ray_caption.artifacts.caption_output import (
    caption_table,
    confidence_column,
    count_doubtful,
    is_output,
    open_output,
)
from ray_caption.artifacts.model_folder import DESCRIPTION_FILE, ModelDescription
from ray_caption.artifacts.recipe import Recipe
from ray_caption.artifacts.search import Search
from ray_caption.artifacts.training_run import MODEL_FOLDER, RUN_FILE, SEARCH_FILE, TrainingRun
from ray_caption.artifacts.workdir import FeatureSet, TopicSet, WorkDir
from ray_caption.config.settings import DEFAULT_MIN_CONFIDENCE
from ray_caption.datasets.corpus import SPLITS
from ray_caption.errors import InputError
from ray_caption.storage import files, lock
from ray_caption.storage.tables import ErrorKind, PartTable, read_parquet
from ray_caption.storage.threads import THREADS, map_ahead

_COUNTED = ("error_kind", "run_id")
_KILLED = "It was killed, or its machine was lost."


def status(path: files.PathLike) -> dict[str, Any]:
    """Report how far a caption output or a work folder has come, whether or not a job is running on it.

    Args:
        path: A caption output or a work folder.

    Returns:
        What `ray-caption status --json` prints. Its `kind` is "captions" or "workdir".

    Raises:
        InputError: The path is neither.
    """
    folder = files.resolve(path)
    if is_output(folder):
        return _caption_status(*open_output(folder))
    if files.stat(WorkDir(folder).corpus_path):
        return _workdir_status(WorkDir(folder))
    if lock.is_held(folder):
        return _caption_status(caption_table(folder), None)
    raise InputError(f"{path} is neither a caption output nor a work folder.")


def _caption_status(table: PartTable, recipe: Recipe | None) -> dict[str, Any]:
    """There is no recipe yet while a first run lists its input."""
    min_confidence = recipe.min_confidence if recipe else DEFAULT_MIN_CONFIDENCE
    fallback, stale_before = (recipe.fallback, recipe.stale_before) if recipe else (None, "")
    confidence, doubtful, by_fallback = confidence_column(table.schema), 0, 0

    def parts() -> Iterator[pa.Table]:
        nonlocal doubtful, by_fallback
        for part in _read(table, [*_COUNTED, confidence, *(["model_id"] if fallback else [])]):
            doubtful += count_doubtful(part[confidence], min_confidence)
            by_fallback += _count(pc.equal(part["model_id"], fallback.model_id)) if fallback else 0
            yield part

    counts = _table_status(table.folder, parts(), stale_before)
    return {
        "kind": "captions",
        "model_id": recipe.model_id if recipe else None,
        "model": recipe.describe_names() if recipe else None,
        "upper_bound": bool(recipe and recipe.upper_bound),
        **counts,
        "doubtful": doubtful,
        "min_confidence": min_confidence,
        "fallback": fallback
        and {"model_id": fallback.model_id, "model": fallback.describe_names(), "rows": by_fallback},
    }


def _read(table: PartTable, columns: Sequence[str]) -> Iterator[pa.Table]:
    yield from map_ahead(lambda part: table.read_part(part, columns), table.parts(), THREADS)


def _count(flags: pa.ChunkedArray) -> int:
    return pc.sum(flags, min_count=0).as_py()


def _tally(values: pa.ChunkedArray) -> Counter[str | None]:
    return Counter({each["values"]: each["counts"] for each in values.value_counts().to_pylist()})


def _table_status(folder: str, parts: Iterable[pa.Table], stale_before: str = "") -> dict[str, Any]:
    """The `parts` have the columns in _COUNTED."""
    running, run = lock.is_held(folder), last_run(folder)
    kinds: Counter[str | None] = Counter()
    stale = 0
    for part in parts:
        kinds += _tally(part["error_kind"])
        stale += _count(pc.less(part["run_id"], stale_before))
    state = "running" if running else run.state if run and run.state != "running" else "stopped"
    return {
        "state": state,
        "complete": state == "finished" and not stale and run is not None and _did_everything(run),
        "cause": None if running or run is None else _KILLED if run.state == "running" else run.cause,
        "seconds_left": run.seconds_left if running and run else None,
        "rows": kinds.total(),
        "succeeded": kinds.pop(None, 0),
        "failures": dict(kinds),
        "awaiting_upgrade": stale,
        "left": run.left if run else None,
        "last_run": run.model_dump(exclude={"state"}) if run else None,
    }


def _did_everything(run: BatchRun) -> bool:
    """Every image of the input has a caption, or an error that the run accepted."""
    return not (run.cause or run.partial or run.left or run.failures.get(ErrorKind.UNREACHABLE))


def _state(folder: str, finished: bool) -> str:
    return "running" if lock.is_held(folder) else "finished" if finished else "stopped"


def _kept_cider(run_folder: str, run: TrainingRun) -> float | None:
    """The score of the folder's model, which may be the start's or another phase's."""
    kept = ModelDescription.find(files.join(run_folder, MODEL_FOLDER, DESCRIPTION_FILE))
    return kept.cider if kept and run.epochs else run.best_cider


def _workdir_status(folder: WorkDir) -> dict[str, Any]:
    splits = _tally(read_parquet(folder.corpus_path, ["split"])["split"])
    found: dict[str, Any] = {"features": {}, "topics": {}, "runs": {}, "searches": {}}
    for name in files.list_names(files.join(folder.path, "features")):
        features = FeatureSet.find(folder.description_path("features", name))
        if features:
            table = folder.features(name)
            counts = _table_status(table.folder, _read(table, _COUNTED))
            found["features"][name] = {"backbone": features.backbone.describe(), **counts}
    for name in files.list_names(files.join(folder.path, "topics")):
        topics = TopicSet.find(folder.description_path("topics", name))
        if topics:
            found["topics"][name] = {
                "features": topics.features,
                "source": topics.extractor.source,
                "words": len(topics.words),
                "scores": topics.scores,
            }
    for name in files.list_names(files.join(folder.path, "runs")):
        run = TrainingRun.find(files.join(folder.run_folder(name), RUN_FILE))
        if run:
            found["runs"][name] = {
                "state": _state(folder.run_folder(name), run.finished),
                "epochs": len(run.epochs),
                "upper_bound": found["topics"].get(run.topic_set, {}).get("source") == "truth",
                "planned_epochs": run.planned_epochs,
                "validation_cider": _kept_cider(folder.run_folder(name), run),
            }
        elif search := Search.find(files.join(folder.run_folder(name), SEARCH_FILE)):
            found["searches"][name] = {
                "state": _state(folder.run_folder(name), search.finished),
                "trials": dict(Counter(trial.state for trial in search.trials)),
                "epochs": search.epochs,
                "validation_cider": search.best.score if search.best else None,
            }
    return {"kind": "workdir", "images": {split: splits[split] for split in SPLITS}, **found}
