"""The `train` command."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ray_caption.artifacts.model_folder import describe_model
from ray_caption.artifacts.training_run import MODEL_FOLDER, SEARCH_FILE, TrainingRun
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.notebook import ShownAsTable
from ray_caption.progress import counted, log, meter, upper_bound_note
from ray_caption.storage import files, lock
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.finishing.finish import finish_model
from ray_caption.training.loop.phases import PHASES
from ray_caption.training.runs.pipeline import run_phases
from ray_caption.training.runs.resume import phase_folders
from ray_caption.training.runs.task_builder import make_task


@dataclass(frozen=True)
class TrainingSummary(ShownAsTable):
    """What `train` made."""

    model: str
    """The folder of the model that validates best, of all phases and the start."""
    phase: str
    """The phase that it comes from."""
    epochs: int
    """Of that phase."""
    best_epoch: int
    """0 if no epoch did as well as `start_from`."""
    validation_cider: float | None
    upper_bound: bool
    """The topics came from the images' own captions."""
    teachers: list[str]
    """The models that wrote some or all of the captions, which are then model-labelled."""


@lists_settings(TrainSettings)
def train(workdir: files.PathLike, *, model: Mapping[str, Any] | None = None, **settings: Any) -> TrainingSummary:
    """Train a captioner on a work folder, or resume doing so.

    Args:
        workdir: A work folder that has features and topics.
        model: The model's settings, such as `{"hidden_size": 256}`. They are the job file's `model` section.

    Returns:
        The folder of the best `model`, and its `validation_cider`.

    Raises:
        InputError: The folder or a setting is wrong, or the run was begun with other data or settings.
        TemporaryError: Storage or the cluster failed. The same call resumes from the last checkpoint.
        RayCaptionError: The loss diverged. The best model so far is kept.
    """
    return run_train(workdir, parse(TrainSettings, settings), parse(ModelSettings, model or {}), RayExecutor())


def run_train(
    workdir: files.PathLike, settings: TrainSettings, architecture: ModelSettings, executor: Executor
) -> TrainingSummary:
    folder = WorkDir.open(workdir)
    task, examples = make_task(folder, architecture, settings)
    if files.stat(files.join(task.folder, SEARCH_FILE)):
        raise InputError(f"{task.folder} holds a search. Use another `name`.")
    start = files.resolve(settings.start_from) if settings.start_from else ""
    if settings.overwrite and any(files.is_under(start, own) for own in phase_folders(task.folder)):
        raise InputError(f"{start} is this run's own model, which the run would replace. Use another `name`.")
    with ray_scope(), lock.hold(task.folder) as confirm_lock:
        run = run_phases(task, functools.partial(_train_and_show, executor, confirm_lock))
        confirm_lock()
        finish_model(folder, task, executor.call)
    examples.warn_of_unreadable()
    model = files.join(task.folder, MODEL_FOLDER)
    described = describe_model(model)
    return TrainingSummary(
        model=model,
        phase=run.phase,
        epochs=len(run.epochs),
        best_epoch=0 if described.is_its_start else run.best_epoch,
        validation_cider=described.cider,
        upper_bound=described.extractor.upper_bound,
        teachers=described.teachers,
    )


def _train_and_show(executor: Executor, confirm_lock: Callable[[], None], task: TrainingTask) -> None:
    def on_epoch(run: TrainingRun) -> None:
        _log_epoch(task.description.extractor.upper_bound, run)
        confirm_lock()

    with meter(PHASES[task.run.phase].title.capitalize(), None, "steps") as shown:
        executor.train(task, shown.update_of, on_epoch)


def _log_epoch(upper_bound: bool, run: TrainingRun) -> None:
    epoch, done = run.epochs[-1], len(run.epochs)
    note = upper_bound_note(upper_bound)
    if done == 1 and run.cider_at_start is not None:
        log.info("Before the first epoch: validation CIDEr %.3f%s", run.cider_at_start, note)
    measure = f"loss {epoch.loss:.3f}" if epoch.reward is None else f"reward {epoch.reward:.3f}"
    score = "no validation images" if epoch.cider is None else f"validation CIDEr {epoch.cider:.3f}"
    score += " (best)" if epoch.cider and run.best_epoch == done and not run.start_is_best else ""
    log.info("Epoch %d/%d: %s, %s, %.0f s%s", done, run.planned_epochs, measure, score, epoch.seconds, note)
    if run.finished and done < run.planned_epochs:
        log.info("Stopping early: no better score in %s (train.patience).", counted(run.train.patience, "epoch"))
