"""Where a chain's runs lie, what they hold so far, and whether a task may go on from that."""

from typing import Any

from ray_caption.artifacts.model_folder import DESCRIPTION_FILE
from ray_caption.artifacts.training_run import (
    CHECKPOINT_FILE,
    CURVES_FOLDER,
    EPOCHS_SETTING,
    HOW_TO_RESTART,
    MODEL_FOLDER,
    RUN_FILE,
    SET_ASIDE_FOLDER,
    TrainingRun,
)
from ray_caption.config.parsing import differences
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.phases import PHASES, Frozen, phases_of

MAY_CHANGE_FREELY = {"name", "workers", "precision", "checkpoint_minutes", "overwrite"}
"""They do not shape the model, so they are not recorded with it."""
_PART_OF_DATA = {"topic_set", "start_from"}
"""These are compared by what they hold, in `TrainingRun.data`."""
_MAY_CHANGE = {"batch_size", "patience", *EPOCHS_SETTING.values()}


def stored_run(folder: str) -> TrainingRun | None:
    """The folder's run, if it has got far enough to be worth keeping."""
    path = files.join(folder, RUN_FILE)
    if files.stat(files.join(folder, CHECKPOINT_FILE)):
        return TrainingRun.find(path)
    run = TrainingRun.find(path) if files.stat(files.join(folder, MODEL_FOLDER, DESCRIPTION_FILE)) else None
    return run if run and run.epochs else None


def phase_folders(home: str) -> list[str]:
    """Wherever a run of this chain could be."""
    return [*(f"{home}.{name}" for name in PHASES), home]


def place_phases(home: str, settings: TrainSettings) -> list[str]:
    """The folder of each phase's run. `home` is the last one's, unless another is there. The rest are `home.PHASE`."""
    wanted = [phase.name for phase in phases_of(settings)]
    try:
        stored = stored_run(home)
    except InputError:  # Its record is damaged.
        if not settings.overwrite:
            raise
        stored = None
    if stored and not settings.overwrite:
        # Phases may be added at the end. One that has begun keeps its place, as the next starts from it.
        later = [phase.name for phase in phases_of(stored.train) if phase.name != Frozen.name]
        begun = [name for name in later if name == stored.phase or stored_run(f"{home}.{name}")]
        if stored.phase not in wanted or [name for name in wanted if name != Frozen.name][: len(begun)] != begun:
            last = PHASES[begun[-1] if begun else stored.phase]
            raise InputError(f"{home} ends with {last.title} under other settings. {HOW_TO_RESTART}")
    at_home = stored.phase if stored and stored.phase in wanted else wanted[-1]
    return [home if name == at_home else f"{home}.{name}" for name in wanted]


def chosen_keys(asked: ModelSettings, settings: TrainSettings) -> list[str]:
    return [*(f"model.{name}" for name in asked.given()), *(f"train.{name}" for name in settings.given())]


def kept_settings(begun: list[TrainingRun]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `model` and `train` values that these runs keep unless others are given, even if a default changes."""
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    for run in begun:
        defaults = {name for name, _ in run.model if f"model.{name}" not in run.chosen}
        if run.train.start_from:  # The start brings the rest.
            defaults &= run.model.free_of_weights()
        model |= {name: getattr(run.model, name) for name in defaults | run.model.free_within_a_run()}
        skipped = MAY_CHANGE_FREELY | _PART_OF_DATA | PHASES[run.phase].unread_settings()
        train |= {name: value for name, value in run.train if name not in skipped and f"train.{name}" not in run.chosen}
    return model, train


def resume(task: TrainingTask) -> TrainingRun:
    """The wanted run with the progress that its folder already holds, if they belong together."""
    stored = stored_run(task.folder)
    if stored is None:
        return task.run
    if stored.data != task.run.data and stored.topic_set != task.run.topic_set:
        raise InputError(f"{task.folder} was trained before the topics were made anew. {HOW_TO_RESTART}")
    if (stored.data, stored.phase) != (task.run.data, task.run.phase):
        start = ", or from another model" if task.initial or stored.train.start_from else ""
        raise InputError(f"{task.folder} was trained on other images, captions or topics{start}. {HOW_TO_RESTART}")
    changed = differences(_fixed_settings(stored), _fixed_settings(task.run))
    if changed:
        raise InputError(f"{task.folder} was trained with {changed}. {HOW_TO_RESTART}")
    run = task.run.with_progress_of(stored)
    if stored.epochs and not files.stat(files.join(task.folder, CHECKPOINT_FILE)) and not run.finished:
        raise InputError(f"{task.folder} has lost its {CHECKPOINT_FILE}, so it cannot go on. {HOW_TO_RESTART}")
    return run


def _fixed_settings(run: TrainingRun) -> dict[str, Any]:
    """Those that must stay the same from the run's first step to its last."""
    phase = PHASES[run.phase]
    model = phase.architecture(run.model, run.train).model_dump(exclude=run.model.free_within_a_run())
    free = MAY_CHANGE_FREELY | _PART_OF_DATA | _MAY_CHANGE | phase.unread_settings()
    return model | run.train.model_dump(exclude=free)


def delete_progress(folder: str) -> None:
    """`model/` stays, until the new run replaces it."""
    files.delete(files.join(folder, CHECKPOINT_FILE))
    for name in (CURVES_FOLDER, SET_ASIDE_FOLDER):
        files.delete_folder(files.join(folder, name))
