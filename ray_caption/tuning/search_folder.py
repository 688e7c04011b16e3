"""Opening a search's folder, and leaving its best model and settings there."""

from dataclasses import replace
from typing import Any

import yaml

from ray_caption.artifacts.model_folder import ModelDescription, bundled_models, load_model
from ray_caption.artifacts.search import Search, Space, Trial
from ray_caption.artifacts.training_run import MODEL_FOLDER, RUN_FILE, SEARCH_FILE
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job
from ray_caption.config.parsing import differences
from ray_caption.config.settings import Job
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.finishing.calibration import RunOnWorker
from ray_caption.training.finishing.finish import finish_model
from ray_caption.training.loop.phases import phases_of
from ray_caption.training.runs.resume import HOW_TO_RESTART, MAY_CHANGE_FREELY
from ray_caption.training.runs.task_builder import default_topics
from ray_caption.tuning.space import grid_points
from ray_caption.tuning.trial import Trials

JOB_FILE = "best.yaml"
# Whether these will do depends on what is stored.
_NEED_A_LOOK = ("model.topics", "train.topic_set", "train.start_from")


def check_trials(trials: Trials, space: Space) -> TrainingTask:
    """Refuse now what would fail a trial hours from now. Returns the task of one possible trial."""
    first, settings = {key: each.values[0] for key, each in space.items()}, trials.settings
    task = trials.task(first)
    for key, each in space.items():
        for values in (first | {key: value} for value in each.values):
            train = load_job(None, trials.fixed | values).train
            phases_of(train)
            if settings.workers > min(train.batch_size, len(task.training)):
                raise InputError(f"{settings.workers} workers cannot share so small a step. Lower tune.workers.")
            if values != first and (key in _NEED_A_LOOK or (train.start_from and key.startswith("model."))):
                trials.task(values)
    if not len(task.validation):
        raise InputError(f"{trials.workdir.path} has no validation images, by which trials are compared.")
    if settings.workers > 1 and settings.gpu_share < 1:
        raise InputError("A trial of several workers needs whole GPUs. Leave out tune.gpu_share.")
    if (settings.trials or len(grid_points(space))) < len(grid_points(space)):
        log.warning(
            "The grids have %d points, and only the first %d get a trial.", len(grid_points(space)), settings.trials
        )
    return task


def topics_to_pin(folder: WorkDir, job: Job) -> str:
    """Those that `train` would take. A search that began on the latest ones stays with them."""
    if job.train.topic_set:
        return job.train.topic_set
    latest = folder.require_latest("topics", job.train.start_from)
    stored = None if job.tune.overwrite else Search.find(files.join(folder.run_folder(job.tune.name), SEARCH_FILE))
    if not job.train.start_from or (stored and stored.trials and stored.fixed.get("train.topic_set") == latest):
        return latest
    return default_topics(folder, job.train)


def kept_defaults(trials: Trials, space: Space) -> dict[str, Any]:
    """The defaults that the search began with, where today's differ. It keeps them, so that all its trials compare."""
    stored = None if trials.settings.overwrite else Search.find(files.join(trials.folder, SEARCH_FILE))
    if stored is None or not stored.trials:
        return {}
    given = {*stored.chosen, *trials.fixed}
    return {
        key: stored.fixed[key]
        for key, value in _shared_settings(trials, space).items()
        if key not in given and stored.fixed.get(key, value) != value
        if key.startswith("train.") or (key.startswith("model.") and not trials.fixed.get("train.start_from"))
    }


def _shared_settings(trials: Trials, space: Space) -> dict[str, Any]:
    """All that the trials share, defaults included, with dotted keys."""
    job = load_job(None, trials.fixed)
    sections = {
        "model": dict(job.model) | dict(job.model.architecture()),
        "train": job.train.model_dump(mode="json", exclude=MAY_CHANGE_FREELY),
        "tune": trials.settings.model_dump(include={"grace_epochs", "reduction"}),
    }
    shared = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return {key: value for key, value in shared.items() if key not in space}


def open_search(trials: Trials, space: Space, data: str, chosen: list[str]) -> Search:
    folder, settings = trials.folder, trials.settings
    if files.stat(files.join(folder, RUN_FILE)):
        raise InputError(f"{folder} holds a run of `train`. Use another `name`.")
    if settings.overwrite:
        # The best model and its settings stay until the new search has its own.
        files.delete_folder(files.join(folder, "trials"))
        files.delete(files.join(folder, SEARCH_FILE))
    whole = load_job(None, trials.fixed)
    wanted = Search(data=data, fixed=_shared_settings(trials, space), chosen=chosen, space=space)
    stored = Search.find(files.join(folder, SEARCH_FILE))
    if stored is None or not stored.trials:
        return wanted
    if stored.space != space:
        raise InputError(f"{folder} holds a search of another space. {HOW_TO_RESTART}")
    compared = dict(wanted.fixed)
    compared.pop("train.start_from", None)  # The starting model is compared by what it holds, in `data`.
    if whole.train.start_from:  # It brings its own model settings, so their defaults play no part.
        given = {*stored.chosen, *chosen}
        compared = {key: value for key, value in compared.items() if key in given or not key.startswith("model.")}
    changed = differences(stored.fixed, compared)
    if changed:
        raise InputError(f"{folder} holds a search with {changed}. {HOW_TO_RESTART}")
    if stored.data != data and whole.train.start_from in bundled_models():
        raise InputError(
            f"{folder} holds a search on other data, or {whole.train.start_from} has been replaced since. "
            f"To go on from the earlier model, set train.start_from to a copy of it, such as an output's _model/ID. "
            f"{HOW_TO_RESTART}"
        )
    if stored.data != data:
        start = ", or from another model" if stored.fixed.get("train.start_from") or whole.train.start_from else ""
        raise InputError(f"{folder} holds a search on other images, captions or topics{start}. {HOW_TO_RESTART}")
    for trial in stored.trials:
        trial.error = None if trial.state == "unfinished" else trial.error
    return stored


def write_job_file(trials: Trials, values: dict[str, Any], best: Trial) -> None:
    job: dict[str, Any] = {
        "workdir": trials.workdir.path,
        "model": {},
        "train": {"name": f"{trials.settings.name}-best"},
    }
    for key, value in values.items():
        section, _, name = key.partition(".")
        job[section][name] = value
    heading = f"# The settings of trial {best.number}. To train with them: ray-caption run {JOB_FILE}\n"
    text = heading + yaml.safe_dump(job, sort_keys=False, allow_unicode=True)
    files.write_bytes(files.join(trials.folder, JOB_FILE), text.encode())


def keep_model(trials: Trials, best: Trial, run_on_worker: RunOnWorker) -> ModelDescription:
    """Copy the best trial's model to the search's own folder."""
    model, target = load_model(files.join(trials.folder, best.model or "")), files.join(trials.folder, MODEL_FOLDER)
    if model.description.is_its_start:
        start = model.description.training["start_from"]
        log.warning(
            "No trial beats the start, %s (CIDEr %.3f), so its weights are kept.", start, model.description.cider
        )
    model.save(target)
    task = trials.task(best.values, best.number)
    finish_model(trials.workdir, replace(task, folder=trials.folder), run_on_worker, trained_in=task.folder)
    return model.description
