"""The `status` command. It takes no lock and starts no Ray, so it is safe beside a running job."""

from collections import Counter
from typing import Any

from ray_caption.artifacts.batch_run import BatchRun, last_run
from ray_caption.artifacts.caption_output import (
    caption_table,
    confidence_column,
    count_doubtful,
    is_output,
    open_output,
)
from ray_caption.artifacts.model_folder import DESCRIPTION_FILE, ModelDescription
from ray_caption.artifacts.recipe import ModelChoice, Recipe
from ray_caption.artifacts.search import Search
from ray_caption.artifacts.training_run import MODEL_FOLDER, RUN_FILE, SEARCH_FILE, TrainingRun
from ray_caption.artifacts.workdir import FeatureSet, TopicSet, WorkDir
from ray_caption.config.settings import DEFAULT_MIN_CONFIDENCE
from ray_caption.datasets.corpus import SPLITS
from ray_caption.errors import InputError
from ray_caption.storage import files, lock
from ray_caption.storage.tables import ErrorKind, PartTable, read_parquet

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
    confidences = (part.column(0) for part in table.read([confidence_column(table.schema)]))
    return {
        "kind": "captions",
        "model_id": recipe.model_id if recipe else None,
        "model": recipe.describe_names() if recipe else None,
        "upper_bound": bool(recipe and recipe.upper_bound),
        **_table_status(table, recipe.stale_before if recipe else ""),
        "doubtful": sum(count_doubtful(part, min_confidence) for part in confidences),
        "min_confidence": min_confidence,
        "fallback": _fallback_status(table, recipe.fallback) if recipe and recipe.fallback else None,
    }


def _fallback_status(table: PartTable, fallback: ModelChoice) -> dict[str, Any]:
    rows = sum(part["model_id"].to_pylist().count(fallback.model_id) for part in table.read(["model_id"]))
    return {"model_id": fallback.model_id, "model": fallback.describe_names(), "rows": rows}


def _table_status(table: PartTable, stale_before: str = "") -> dict[str, Any]:
    running, run = lock.is_held(table.folder), last_run(table.folder)
    kinds: Counter[str | None] = Counter()
    stale = 0
    for part in table.read(["error_kind", "run_id"]):
        kinds.update(part["error_kind"].to_pylist())
        stale += sum(run_id < stale_before for run_id in part["run_id"].to_pylist())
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
    splits = Counter(read_parquet(folder.corpus_path, ["split"])["split"].to_pylist())
    found: dict[str, Any] = {"features": {}, "topics": {}, "runs": {}, "searches": {}}
    for name in files.list_names(files.join(folder.path, "features")):
        features = FeatureSet.find(folder.description_path("features", name))
        if features:
            found["features"][name] = {"backbone": features.backbone.describe(), **_table_status(folder.features(name))}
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
