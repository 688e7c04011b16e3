"""The `tune` command."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_caption.artifacts.search import Trial
from ray_caption.artifacts.training_run import MODEL_FOLDER
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import Job, TuneSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import RayExecutor
from ray_caption.distributed.tune import search_on_cluster
from ray_caption.errors import RayCaptionError
from ray_caption.notebook import ShownAsTable
from ray_caption.pages.trials import trial_plot, trial_rows, trial_table
from ray_caption.progress import counted, log
from ray_caption.storage import files, lock
from ray_caption.tuning.sampler import importances
from ray_caption.tuning.search_folder import (
    JOB_FILE,
    check_trials,
    keep_model,
    kept_defaults,
    open_search,
    topics_to_pin,
    write_job_file,
)
from ray_caption.tuning.space import read_space
from ray_caption.tuning.study import StudyController
from ray_caption.tuning.trial import Trials

_TABLE_FILE, _PLOT_FILE = "trials.csv", "trials.png"


@dataclass(frozen=True)
class SearchSummary(ShownAsTable):
    """What `tune` found."""

    model: str
    """The folder of the best trial's model."""
    job_file: str
    """Its settings."""
    validation_cider: float
    upper_bound: bool
    """The topics came from the images' own captions."""
    trials: list[dict[str, Any]]
    """The rows of `trials.csv`, best first."""


@lists_settings(TuneSettings)
def tune(
    workdir: files.PathLike,
    *,
    model: Mapping[str, Any] | None = None,
    train: Mapping[str, Any] | None = None,
    **settings: Any,
) -> SearchSummary:
    """Search for the best settings with Ray Tune, or resume doing so.

    Args:
        workdir: A work folder that has features, topics and validation images.
        model: The model's settings that all trials share.
        train: The training settings that all trials share.

    Returns:
        The best trial's `model` folder, a `job_file` with its settings, and a row for each of the `trials`.

    Raises:
        InputError: The space or a setting is wrong, or the search was begun with others.
        TemporaryError: Storage or the cluster failed. The same call resumes.
        RayCaptionError: No trial came to a score.
    """
    job = parse(Job, {"model": model or {}, "train": train or {}, "tune": settings})
    space, folder = read_space(job.tune.space), WorkDir.open(workdir)
    shared = {
        f"{section}.{name}": value
        for section in ("model", "train")
        for name, value in getattr(job, section).model_dump(mode="json", exclude_unset=True).items()
        if name not in ("name", "workers", "overwrite") and f"{section}.{name}" not in space
    }
    # The topics are pinned, as another command may make a newer set while the search runs.
    pinned = {"train.topic_set": topics_to_pin(folder, job)}
    subset = {"train.max_images": job.tune.max_images} if job.tune.max_images else {}
    asked = Trials(folder, job.tune, shared | pinned | subset, os.getcwd())
    kept = kept_defaults(asked, space)
    trials = replace(asked, fixed=kept | asked.fixed)
    task = check_trials(trials, space)

    with ray_scope(), lock.hold(trials.folder) as confirm_lock:
        search = open_search(trials, space, task.run.data, list(asked.fixed))
        study = StudyController(search, job.tune, trials.folder, functools.partial(_on_result, trials), confirm_lock)
        try:
            if study.trials_left:
                search.finished = False
                search_on_cluster(study, trials.run, files.join(trials.folder, "_ray"))
            search.finished = True
        finally:
            study.save()
            files.write_bytes(files.join(trials.folder, _TABLE_FILE), trial_table(search))
            files.write_bytes(files.join(trials.folder, _PLOT_FILE), trial_plot(search, importances(search)))
        best = search.best
        if best is None:
            cause = next((trial.error for trial in search.trials if trial.error), "Raise tune.hours.")
            raise RayCaptionError(f"No trial in {trials.folder} came to a score. {cause}")
        write_job_file(trials, kept | shared | pinned | best.values, best)
        described = keep_model(trials, best, RayExecutor().call)
    best_model, job_file = (files.join(trials.folder, name) for name in (MODEL_FOLDER, JOB_FILE))
    return SearchSummary(
        best_model, job_file, described.cider or 0, described.extractor.upper_bound, trial_rows(search)
    )


def _on_result(trials: Trials, trial: Trial) -> None:
    if trial.state != "unfinished":
        trials.delete_checkpoints(trial)
    if trial.error:
        log.warning("Trial %d failed. %s", trial.number, trial.error)
    else:
        state = "goes on" if trial.state == "unfinished" else trial.state
        log.info(
            "Trial %d %s after %s: CIDEr %.3f", trial.number, state, counted(len(trial.curve), "epoch"), trial.score
        )
