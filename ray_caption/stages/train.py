"""The `train` command: one phase on stored grids, and perhaps a second that fine-tunes the backbone."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_caption.distributed.scope import ray_scope
from ray_caption.distributed.training import train_on_cluster
from ray_caption.errors import InputError
from ray_caption.learning.fine_tuning import tuned_parameters
from ray_caption.learning.history import CHECKPOINT_FILE, MODEL_FOLDER, RUN_FILE, TrainingRun
from ray_caption.learning.pixel_store import PixelStore
from ray_caption.learning.task import TrainingTask
from ray_caption.models.backbone import Backbone
from ray_caption.models.backbone_files import fetch_pinned_backbone
from ray_caption.models.folder import CALIBRATION_FILE, DESCRIPTION_FILE, WEIGHTS_FILE, load_model
from ray_caption.progress import log, meter, upper_bound_note
from ray_caption.settings import ModelSettings, TrainSettings, differences, parse
from ray_caption.stages.calibration import add_calibration
from ray_caption.stages.training_task import first_embeddings, make_task
from ray_caption.stages.workdir import WorkDir
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint

_MAY_CHANGE = {
    "name",
    "workers",
    "batch_size",
    "epochs",
    "fine_tune_epochs",
    "patience",
    "precision",
    "overwrite",
    "topic_set",
}
_SECOND_PHASE = {"fine_tune_epochs", "fine_tune_rate", "fine_tune_layers"}
_WAY_ON = "Use another --name, or pass --overwrite."


@dataclass(frozen=True)
class TrainingSummary:
    model: str
    """The folder of the best epoch's model."""
    epochs: int
    best_epoch: int
    validation_cider: float | None
    upper_bound: bool
    """The topics came from the images' own captions."""


def train(workdir: files.PathLike, *, model: Mapping[str, Any] | None = None, **settings: Any) -> TrainingSummary:
    """Train a captioner on a work folder, or resume doing so. `model` holds the model's settings."""
    chosen, architecture, folder = (
        parse(TrainSettings, settings),
        parse(ModelSettings, model or {}),
        WorkDir.open(workdir),
    )
    task, examples = make_task(folder, architecture, chosen)
    with ray_scope(), lock.hold(task.folder):
        if chosen.fine_tune_epochs:
            run = _run_phase(_second_phase(folder, task, [image.uri for image in examples.images]))
        else:
            _check_phases(task)
            run = _run_phase(task)
            add_calibration(folder, task, [examples.images[image].uri for image in task.training])
    examples.warn_of_unreadable()
    score, upper_bound = run.epochs[run.best_epoch - 1].cider, task.description.extractor.upper_bound
    return TrainingSummary(files.join(task.folder, MODEL_FOLDER), len(run.epochs), run.best_epoch, score, upper_bound)


def _second_phase(folder: WorkDir, task: TrainingTask, uris: list[str]) -> TrainingTask:
    """Train the first phase as a run of its own, and return the task that goes on from its best model."""
    settings, architecture = task.run.train, task.run.model
    backbone = fetch_pinned_backbone(task.description.backbone)
    # What can refuse the second phase comes before the hours of the first.
    tuned_parameters(Backbone(backbone), settings.fine_tune_layers)
    _check_phases(task)
    if not settings.visual_attention_first and architecture.decoder == "simnet":
        architecture = architecture.model_copy(
            update={"input_attention": False, "output_attention": False, "gate": 1.0}
        )
    own = {"name": f"{settings.name}.frozen", "overwrite": False}
    first, _ = make_task(folder, architecture, parse(TrainSettings, settings.model_dump(exclude=_SECOND_PHASE) | own))
    with lock.hold(first.folder):
        try:
            _resume(first)
        except InputError:
            # --overwrite spares a first phase that would come out the same.
            if not settings.overwrite:
                raise
            _delete_progress(first.folder)
        # Once the second phase has begun, a better first model would only cut it off from its start.
        if settings.overwrite or not _stored_run(task.folder):
            _run_phase(first)
        start = load_model(files.join(first.folder, MODEL_FOLDER))
    second = {"epochs": settings.fine_tune_epochs, "learning_rate": settings.fine_tune_rate, "schedule": "decay"}
    run = task.run.model_copy(
        update={"data": fingerprint(task.run.data, start.id), "train": settings.model_copy(update=second)}
    )
    store = PixelStore(uris, backbone.spec.preprocessing)
    return replace(task, run=run, store=store, initial=start.part("decoder."), backbone=backbone)


def _run_phase(task: TrainingTask) -> TrainingRun:
    settings, record = task.run.train, files.join(task.folder, RUN_FILE)
    run = task.run if settings.overwrite else _resume(task)
    if settings.word_vectors and not task.initial and not run.epochs:
        task = replace(task, initial=first_embeddings(settings.word_vectors, task.description, settings.seed))
    if settings.overwrite:
        _delete_progress(task.folder)
    run.save(record)
    if not run.finished:
        with meter("Fine-tuning" if task.backbone else "Training", None, "steps") as shown:
            train_on_cluster(
                task, shown.update_of, functools.partial(_log_epoch, task.description.extractor.upper_bound)
            )
    return TrainingRun.load(record)


def _delete_progress(folder: str) -> None:
    files.delete(files.join(folder, CHECKPOINT_FILE))
    for name in (DESCRIPTION_FILE, WEIGHTS_FILE, CALIBRATION_FILE):
        files.delete(files.join(folder, MODEL_FOLDER, name))


def _stored_run(folder: str) -> TrainingRun | None:
    """The folder's run, if it has got far enough to be worth keeping."""
    kept = [files.join(folder, CHECKPOINT_FILE), files.join(folder, MODEL_FOLDER, DESCRIPTION_FILE)]
    return TrainingRun.find(files.join(folder, RUN_FILE)) if any(map(files.stat, kept)) else None


def _check_phases(task: TrainingTask) -> None:
    stored, wanted = _stored_run(task.folder), task.run.train
    if stored and not wanted.overwrite and bool(stored.train.fine_tune_epochs) != bool(wanted.fine_tune_epochs):
        raise InputError(
            f"{task.folder} was trained with{'out' if wanted.fine_tune_epochs else ''} fine-tuning. {_WAY_ON}"
        )


def _resume(task: TrainingTask) -> TrainingRun:
    """The wanted run with the epochs that its folder already holds, if they belong together."""
    if (stored := _stored_run(task.folder)) is None:
        return task.run
    if stored.data != task.run.data:
        start = ", or from another first phase" if task.backbone else ""
        raise InputError(f"{task.folder} was trained on other images, captions or topics{start}. {_WAY_ON}")
    before, now = (
        {**run.model.model_dump(), **run.train.model_dump(exclude=_MAY_CHANGE)} for run in (stored, task.run)
    )
    if changed := differences(before, now):
        raise InputError(f"{task.folder} was trained with {changed}. {_WAY_ON}")
    run = task.run.model_copy(update={"epochs": stored.epochs})
    if stored.epochs and not files.stat(files.join(task.folder, CHECKPOINT_FILE)) and not run.finished:
        raise InputError(f"{task.folder} has lost its {CHECKPOINT_FILE}, so it cannot go on. {_WAY_ON}")
    return run


def _log_epoch(upper_bound: bool, run: TrainingRun) -> None:
    epoch, done = run.epochs[-1], len(run.epochs)
    score = "no validation images" if epoch.cider is None else f"validation CIDEr {epoch.cider:.3f}"
    score += " (best)" if epoch.cider and run.best_epoch == done else ""
    note = upper_bound_note(upper_bound)
    log.info("Epoch %d/%d: loss %.3f, %s, %.0f s%s", done, run.train.epochs, epoch.loss, score, epoch.seconds, note)
