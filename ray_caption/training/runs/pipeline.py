"""A run's phases: on frozen features, then perhaps fine-tuning, then perhaps self-critical training.

The last phase lives in the run's own folder. Each earlier one is a run of its own, `NAME.PHASE`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import HOW_TO_RESTART, MODEL_FOLDER, RUN_FILE, TrainingRun
from ray_caption.errors import InputError
from ray_caption.models.backbone import Backbone
from ray_caption.progress import log
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint
from ray_caption.training.data.stores import PixelStore
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.fine_tuning import tuned_parameters
from ray_caption.training.loop.phases import PHASES, Frozen, Phase, phases_of
from ray_caption.training.runs.resume import delete_progress, move_progress, resume, stored_run
from ray_caption.training.runs.task_builder import first_embeddings

Execute = Callable[[TrainingTask], None]
"""Runs the training loop on a task, somewhere."""


def run_phases(whole: TrainingTask, execute: Execute, finish: Execute = lambda task: None) -> TrainingRun:
    """Do what is left of each phase, and return the last one's record. The caller holds the run's folder.

    `finish` is given an earlier phase whose model beats the next one's, as users will want that model.
    """
    settings = whole.run.train
    phases = phases_of(settings)
    folders = {phase: f"{whole.folder}.{phase.name}" for phase in phases[:-1]} | {phases[-1]: whole.folder}
    if any(phase.trains_backbone for phase in phases):  # Refuse a wrong layer now, not after the first phase.
        tuned_parameters(Backbone(fetch_pinned_backbone(whole.description.backbone)), settings.fine_tune_layers)
    _make_room(whole, folders)

    runs: list[TrainingRun] = []
    for place, phase in enumerate(phases):
        task, is_last = _phase_task(whole, phase, folders), phase == phases[-1]
        with nullcontext() if is_last else lock.hold(task.folder):
            # `overwrite` spares an earlier phase that would come out the same.
            afresh = settings.overwrite and (is_last or not _can_resume(task))
            run = task.run if afresh else resume(task)
            # Once the next phase has begun, a better model here would only cut it off from its start.
            if is_last or settings.overwrite or not (run.epochs and stored_run(folders[phases[place + 1]])):
                run = _train(replace(task, run=run), afresh, execute)
        if runs and (run.best_cider or 0) < (runs[-1].best_cider or 0):
            better = _phase_task(whole, phases[place - 1], folders)
            log.warning("The model in %s validates better than this phase's.", better.folder)
            with lock.hold(better.folder):
                finish(better)
        if not runs and run.cider_at_start and (run.best_cider or 0) < run.cider_at_start:
            log.warning(
                "No epoch validates as well as the start, %s (CIDEr %.3f). Keep that model, or try a lower rate.",
                settings.start_from,
                run.cider_at_start,
            )
        runs.append(run)
    return runs[-1]


def _make_room(whole: TrainingTask, folders: dict[Phase, str]) -> None:
    """When a run gains a phase, what it has learned so far moves to the folder of an earlier phase."""
    try:
        stored = stored_run(whole.folder)
    except InputError:  # Its record is damaged.
        if whole.run.train.overwrite:
            return
        raise
    if stored is None:
        return
    last, wanted = PHASES[stored.phase], list(folders)
    if last in wanted[:-1] and _can_resume(replace(_phase_task(whole, last, folders), folder=whole.folder)):
        move_progress(whole.folder, folders[last])
        return
    changed = set(phases_of(stored.train)) ^ set(wanted)
    if changed - {PHASES[Frozen.name]} and not whole.run.train.overwrite:
        raise InputError(f"{whole.folder} ends with {last.title} under other settings. {HOW_TO_RESTART}")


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


def _phase_task(whole: TrainingTask, phase: Phase, folders: dict[Phase, str]) -> TrainingTask:
    """The phase's own task. It starts from the best model of the phase before, which must exist."""
    settings, data = whole.run.train, whole.run.data
    task = replace(whole, folder=folders[phase])
    place = list(folders).index(phase)
    if place > 0:
        start = load_model(files.join(list(folders.values())[place - 1], MODEL_FOLDER))
        task = replace(task, initial=start.part("decoder."), backbone=start.tuned_backbone())
        data = fingerprint(data, start.id)
    if phase.trains_backbone:
        task = replace(task, backbone=fetch_pinned_backbone(whole.description.backbone))
    if task.backbone:
        task = replace(task, store=PixelStore(task.uris, task.backbone.spec.preprocessing))
    architecture = phase.architecture(whole.run.model, settings)
    run = whole.run.model_copy(
        update={"phase": phase.name, "data": data, "model": architecture, "train": phase.loop_settings(settings)}
    )
    return replace(task, run=run, description=task.description.model_copy(update={"settings": architecture}))
