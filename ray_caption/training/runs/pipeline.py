"""A chain of runs: on frozen features, then perhaps fine-tuning, then perhaps self-critical training.

Each is a run with its own folder, and starts from the best model of the one before. The best of all is `NAME/model`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
from ray_caption.artifacts.model_folder import describe_model, load_model
from ray_caption.artifacts.training_run import (
    MODEL_FOLDER,
    RUN_FILE,
    SET_ASIDE_FOLDER,
    TrainingRun,
    own_model_folder,
)
from ray_caption.errors import InputError
from ray_caption.models.backbone import Backbone
from ray_caption.progress import log
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint
from ray_caption.training.data.stores import PixelStore
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.fine_tuning import tuned_parameters
from ray_caption.training.loop.phases import Phase, phases_of
from ray_caption.training.runs.resume import delete_progress, place_phases, resume, stored_run
from ray_caption.training.runs.task_builder import first_embeddings

Execute = Callable[[TrainingTask], None]
"""Runs the training loop on a task, somewhere."""


def run_phases(whole: TrainingTask, execute: Execute) -> TrainingRun:
    """Do what is left of each phase, and put the best model in the task's folder. The caller holds that folder.

    Returns the record of the run that made that model.
    """
    settings = whole.run.train
    phases = phases_of(settings)
    if any(phase.trains_backbone for phase in phases):  # Refuse a wrong layer now, not after the first phase.
        tuned_parameters(Backbone(fetch_pinned_backbone(whole.description.backbone)), settings.fine_tune_layers)
    folders = place_phases(whole.folder, settings)

    runs: dict[str, TrainingRun] = {}
    for phase, folder, before, after in zip(phases, folders, [None, *folders], [*folders[1:], None], strict=False):
        task = _phase_task(whole, phase, folder, before)
        with nullcontext() if folder == whole.folder else lock.hold(folder):
            # `overwrite` spares an earlier phase that would come out the same.
            afresh = settings.overwrite and (after is None or not _can_resume(task))
            run = task.run if afresh else resume(task)
            # Once the next phase has begun, a better model here would only cut it off from its start.
            if settings.overwrite or not (after and run.epochs and stored_run(after)):
                run = _train(replace(task, run=run), afresh, execute)
        runs[folder] = run
    if not (all(run.compared for run in runs.values()) and _makers(whole.folder, runs)):
        _keep_best(whole.folder, runs)
    return _makers(whole.folder, runs)[-1]


def best_model_folder(run_folders: list[str]) -> str:
    """Of these runs' own models, the one that validates best. The later one wins a tie."""
    return max(map(own_model_folder, reversed(run_folders)), key=lambda model: describe_model(model).cider or 0)


def _makers(home: str, runs: dict[str, TrainingRun]) -> list[TrainingRun]:
    """The runs whose own model is the one in `home/model`."""
    kept = describe_model(files.join(home, MODEL_FOLDER))
    return [run for folder, run in runs.items() if describe_model(own_model_folder(folder)) == kept]


def _keep_best(home: str, runs: dict[str, TrainingRun]) -> None:
    """Copy the best model to `home/model`. The model of the run that lives in `home` is set aside, and never lost."""
    best, target = best_model_folder(list(runs)), files.join(home, MODEL_FOLDER)
    if best != own_model_folder(list(runs)[-1]):
        log.warning("The last phase did not help: %s validates better, so it is the model that is kept.", best)
    model = load_model(best)
    if model.description.is_its_start:
        log.warning(
            "No epoch validates as well as the start, %s (CIDEr %.3f), so its weights are kept. Try a lower rate.",
            runs[home].train.start_from,
            model.description.cider,
        )
    if best != target:
        if own_model_folder(home) == target:
            load_model(target).save(files.join(home, SET_ASIDE_FOLDER))
        model.save(target)
    for folder, run in runs.items():
        if not run.compared:
            run.model_copy(update={"compared": True}).save(files.join(folder, RUN_FILE))


def _train(task: TrainingTask, afresh: bool, execute: Execute) -> TrainingRun:
    settings, record = task.run.train, files.join(task.folder, RUN_FILE)
    if settings.word_vectors and not task.initial and not task.run.epochs:
        task = replace(task, initial=first_embeddings(settings.word_vectors, task.description, settings.seed))
    if afresh:
        delete_progress(task.folder)
    task.run.save(record)
    if not task.run.finished:
        execute(task)
    return TrainingRun.load(record)


def _can_resume(task: TrainingTask) -> bool:
    try:
        resume(task)
    except InputError:
        return False
    return True


def _phase_task(whole: TrainingTask, phase: Phase, folder: str, before: str | None) -> TrainingTask:
    """The task of one run. It starts from the best model of the run in `before`, which must exist."""
    task, data = replace(whole, folder=folder, is_first=before is None), whole.run.data
    if before:
        start = load_model(own_model_folder(before))
        task = replace(task, initial=start.part("decoder."), backbone=start.tuned_backbone())
        data = fingerprint(data, start.id)
    if phase.trains_backbone:
        task = replace(task, backbone=fetch_pinned_backbone(whole.description.backbone))
    if task.backbone:
        task = replace(task, store=PixelStore(task.uris, task.backbone.spec.preprocessing))
    architecture = phase.architecture(whole.run.model, whole.run.train)
    run = whole.run.model_copy(update={"phase": phase.name, "data": data})
    return replace(task, run=run, description=task.description.model_copy(update={"settings": architecture}))
