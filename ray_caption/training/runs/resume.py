"""What a run's folder holds so far, and whether a task may go on from it."""

from ray_caption.artifacts.model_folder import DESCRIPTION_FILE, MODEL_FILES
from ray_caption.artifacts.training_run import (
    CHECKPOINT_FILE,
    CURVES_FOLDER,
    HOW_TO_RESTART,
    MODEL_FOLDER,
    RUN_FILE,
    TrainingRun,
)
from ray_caption.config.parsing import differences
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.phases import PHASES

MAY_CHANGE_FREELY = {"name", "workers", "precision", "checkpoint_minutes", "overwrite"}
# The topics and the starting model are compared by what they hold, in `TrainingRun.data`.
_MAY_CHANGE = {
    "batch_size",
    "epochs",
    "fine_tune_epochs",
    "self_critical_epochs",
    "patience",
    "topic_set",
    "start_from",
}
_NEVER_KEPT = {"topic_set", "start_from", "fine_tune_epochs", "self_critical_epochs"}
_MODEL_FILES = [files.join(MODEL_FOLDER, name) for name in MODEL_FILES]


def stored_run(folder: str) -> TrainingRun | None:
    """The folder's run, if it has got far enough to be worth keeping."""
    kept = [files.join(folder, CHECKPOINT_FILE), files.join(folder, MODEL_FOLDER, DESCRIPTION_FILE)]
    return TrainingRun.find(files.join(folder, RUN_FILE)) if any(map(files.stat, kept)) else None


def chosen_keys(asked: ModelSettings, settings: TrainSettings) -> list[str]:
    return [*(f"model.{name}" for name in asked.given()), *(f"train.{name}" for name in settings.given())]


def with_settings_of(
    begun: TrainingRun, asked: ModelSettings, settings: TrainSettings
) -> tuple[ModelSettings, TrainSettings]:
    """What was left to its default, then and now, stays as the run has it. So a changed default stops no run."""
    model = {
        name: value
        for name, value in begun.model
        if f"model.{name}" not in begun.chosen or name in begun.model.free_within_a_run()
    }
    skipped = MAY_CHANGE_FREELY | _NEVER_KEPT | PHASES[begun.phase].unread_settings()
    train = {name: value for name, value in begun.train if f"train.{name}" not in begun.chosen and name not in skipped}
    return asked.model_copy(update=model | asked.given()), settings.model_copy(update=train | settings.given())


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
    before, now = (
        run.model.model_dump(exclude=run.model.free_within_a_run())
        | run.train.model_dump(exclude=_MAY_CHANGE | MAY_CHANGE_FREELY)
        for run in (stored, task.run)
    )
    changed = differences(before, now)
    if changed:
        raise InputError(f"{task.folder} was trained with {changed}. {HOW_TO_RESTART}")
    run = task.run.with_progress_of(stored)
    if stored.epochs and not files.stat(files.join(task.folder, CHECKPOINT_FILE)) and not run.finished:
        raise InputError(f"{task.folder} has lost its {CHECKPOINT_FILE}, so it cannot go on. {HOW_TO_RESTART}")
    return run


def delete_progress(folder: str) -> None:
    """The model stays, until the first epoch of the new start replaces it."""
    files.delete(files.join(folder, CHECKPOINT_FILE))
    files.delete_folder(files.join(folder, CURVES_FOLDER))


def move_progress(source: str, target: str) -> None:
    if stored_run(target) not in (None, stored_run(source)):
        raise InputError(f"{source} would move to {target}, which holds another run. Use another `name`.")
    curves = [files.join(CURVES_FOLDER, name) for name in files.list_names(files.join(source, CURVES_FOLDER))]
    for name in (*curves, *_MODEL_FILES, CHECKPOINT_FILE, RUN_FILE):
        if files.stat(files.join(source, name)):
            files.write_bytes(files.join(target, name), files.read_bytes(files.join(source, name)))
    delete_progress(source)
    for name in _MODEL_FILES:
        files.delete(files.join(source, name))
