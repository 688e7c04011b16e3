"""One trial of a search: an ordinary run that pauses at each rung to report."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ray_caption.artifacts.model_folder import bundled_models
from ray_caption.artifacts.search import Progress, Trial
from ray_caption.artifacts.training_run import CHECKPOINT_FILE, RUN_FILE, TrainingRun
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job
from ray_caption.config.settings import TuneSettings
from ray_caption.errors import RayCaptionError, TemporaryError
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.runs.pipeline import Execute, best_model_folder, run_phases
from ray_caption.training.runs.resume import phase_folders
from ray_caption.training.runs.task_builder import make_task
from ray_caption.tuning.study import rungs


@dataclass(frozen=True)
class Trials:
    """Builds and runs the trials of one search. It is sent to each trial's worker."""

    workdir: WorkDir
    settings: TuneSettings
    fixed: dict[str, Any]
    """The `model` and `train` settings that all trials share, with dotted keys."""
    home: str
    """The driver's working directory, which a trial's worker does not share."""

    @property
    def folder(self) -> str:
        return self.workdir.run_folder(self.settings.name)

    def task(self, values: Mapping[str, Any], number: int = 0) -> TrainingTask:
        settings = {**self.fixed, **values}
        for key in ("train.start_from", "train.word_vectors"):
            path = settings.get(key)
            if path and not (path in bundled_models() or files.is_remote(path) or path.startswith("~")):
                settings[key] = files.join(self.home, path)
        job = load_job(None, settings)
        return make_task(self.workdir, job.model, job.train, self._phase_folders(number)[-1])[0]

    def run(self, trial: Trial, train: Execute, report: Callable[[Progress], None]) -> None:
        def train_by_rungs(task: TrainingTask) -> None:
            run = task.run
            before = len(self._progress(trial).curve) - len(run.epochs)
            for rung in (rung for rung in rungs(self.settings, before + run.planned_epochs) if rung > before):
                if len(run.epochs) < rung - before and not run.finished:
                    train(replace(task, until=rung - before))
                    run = TrainingRun.load(files.join(task.folder, RUN_FILE))
                if before + len(run.epochs) >= rung and not (run.finished and task.folder == whole.folder):
                    so_far = self._progress(trial)
                    report(so_far.model_copy(update={"curve": so_far.curve[:rung]}))
            if not run.finished:
                train(task)

        ending: dict[str, Any] = {"state": "finished"}
        try:
            whole = self.task(trial.values, trial.number)
            run_phases(whole, train_by_rungs)
        except (TemporaryError, OSError):
            raise  # Tune starts the trial again.
        except Exception as error:  # Such as a divergence, or a model too large for the GPU.
            cause = "" if isinstance(error, RayCaptionError) else f"{type(error).__name__}: "
            ending = {"state": "failed", "error": cause + " ".join(str(error).split())}
        report(self._progress(trial).model_copy(update=ending))

    def delete_checkpoints(self, trial: Trial) -> None:
        for folder in self._phase_folders(trial.number):
            with suppress(OSError):
                files.delete(files.join(folder, CHECKPOINT_FILE))

    def _phase_folders(self, number: int) -> list[str]:
        return phase_folders(files.join(self.folder, "trials", f"{number:04}"))

    def _progress(self, trial: Trial) -> Progress:
        runs = {place: TrainingRun.find(files.join(place, RUN_FILE)) for place in self._phase_folders(trial.number)}
        epochs = {place: run.epochs for place, run in runs.items() if run and run.epochs}
        if not epochs:
            return Progress()
        best = best_model_folder(list(epochs))
        return Progress(
            curve=[epoch.cider or 0 for own in epochs.values() for epoch in own],
            model=files.join("trials", files.name(files.parent(best)), files.name(best)),
        )
