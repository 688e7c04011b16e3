"""A search on Ray Tune, which schedules the trials and stops the weak ones. The StudyController chooses them."""

import functools
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from ray_caption.artifacts.search import Progress, Trial
from ray_caption.distributed.cluster.elastic import ElasticPool
from ray_caption.distributed.cluster.private_cluster import environment
from ray_caption.distributed.cluster.ray_errors import translate_ray_errors
from ray_caption.distributed.cluster.resources import log_resource_shortages
from ray_caption.distributed.cluster.shared_paths import check_shared
from ray_caption.distributed.cluster.sizing import Pool, size_search
from ray_caption.distributed.train.training import as_storage_path, train_in_worker, train_on_pool
from ray_caption.progress import counted, log
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.trainer import TrainerCallbacks
from ray_caption.tuning.study import StudyController, rungs

RunTrial = Callable[[Trial, Callable[[TrainingTask], None], Callable[[Progress], None]], None]
"""Takes a trial, what trains a task, and what hears of progress. The last does not return if the trial is stopped."""

_RESTARTS = 3
_COORDINATOR_CPUS = 0.001
_QUIET = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def search_on_cluster(study: StudyController, run_trial: RunTrial, scratch: str) -> None:
    settings = study.settings
    elastic = ElasticPool(lambda nodes: size_search(nodes, settings, study.trials_left))
    elastic.wait_for_pool()
    pool = elastic.wanted  # Trials that find no room wait, which is what makes an autoscaler add nodes.
    check_shared(written=[files.parent(scratch)])
    at_once, each = pool.workers // settings.workers, replace(pool, workers=settings.workers)
    log.info("Searching on %s a trial, %s at once", each.describe("automatic precision"), counted(at_once, "trial"))

    def trainable(config: dict[str, Any]) -> None:
        run_trial(Trial.model_validate_json(config["trial"]), functools.partial(_train, each), _report)

    resources = each.resources_each if each.workers == 1 else {"CPU": _COORDINATOR_CPUS}
    try:
        with environment(_QUIET), log_resource_shortages(pool), translate_ray_errors():
            tune.Tuner(
                tune.with_resources(trainable, resources),
                tune_config=tune.TuneConfig(
                    search_alg=_StudySearcher(study),
                    scheduler=_ResumableASHA(study),
                    num_samples=-1,
                    max_concurrent_trials=at_once,
                    time_budget_s=study.seconds_left if math.isfinite(study.seconds_left) else None,
                ),
                run_config=tune.RunConfig(
                    name=secrets.token_hex(8),
                    storage_path=as_storage_path(scratch),
                    verbose=0,
                    callbacks=[_TrialErrorCallback(study)],
                    failure_config=tune.FailureConfig(max_failures=_RESTARTS),
                ),
            ).fit()
    finally:
        with suppress(OSError):
            files.delete_folder(scratch)
    # Tune takes Ctrl-C for itself, ends its trials, and returns as if all were done.
    under_way = any(trial.state == "unfinished" and not trial.error for trial in study.search.trials)
    if study.seconds_left > 0 and (under_way or study.trials_left):
        raise KeyboardInterrupt


def _train(pool: Pool, task: TrainingTask) -> None:
    """A trial trains up to a rung, and then reports. So when Tune stops it, it has no workers to leave behind."""
    ignore = TrainerCallbacks(*[lambda *_: None] * 3)
    if pool.workers > 1:
        while not train_on_pool(task, pool, ignore):
            pass  # Other trials hold the room.
    else:
        train_in_worker(task, pool, torch.device(pool.device), ignore)


def _report(progress: Progress) -> None:
    scores = {"epoch": len(progress.curve), "cider": progress.score} if progress.state == "unfinished" else {}
    tune.report({**scores, "progress": progress.model_dump_json()})


class _StudySearcher(Searcher):
    def __init__(self, study: StudyController) -> None:
        super().__init__("cider", "max")
        self._study = study

    def suggest(self, trial_id: str) -> Any:
        trial = self._study.next_trial()
        return {"number": trial.number, "trial": trial.model_dump_json()} if trial else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has told the StudyController."""

    def save(self, checkpoint_path: str) -> None:
        """The StudyController keeps the record."""


class _ResumableASHA(ASHAScheduler):
    """ASHA that starts from the record, and adds its verdicts to it."""

    def __init__(self, study: StudyController) -> None:
        settings, self._study = study.settings, study
        super().__init__("epoch", "cider", "max", 10**6, settings.grace_epochs, settings.reduction)
        for trial in study.search.trials:
            if trial.state != "unfinished":
                earlier: Any = SimpleNamespace(trial_id=f"earlier-{trial.number}")
                self.on_trial_add(earlier, earlier)
                for epoch in rungs(settings, len(trial.curve)):
                    super().on_trial_result(earlier, earlier, {"epoch": epoch, "cider": max(trial.curve[:epoch])})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        verdict, number = super().on_trial_result(tune_controller, trial, result), trial.config["number"]
        progress = Progress.model_validate_json(result["progress"])
        if progress.state == "unfinished":
            if len(progress.curve) <= len(self._study.search.trials[number - 1].curve):
                return self.CONTINUE  # A resumed trial reports the rungs that it has passed before.
            progress.state = "stopped" if verdict == self.STOP else "unfinished"
        self._study.record_result(number, progress)
        return verdict


class _TrialErrorCallback(tune.Callback):
    """Hears of a trial that Tune has given up restarting."""

    def __init__(self, study: StudyController) -> None:
        self._study = study

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        known = self._study.search.trials[trial.config["number"] - 1]
        last_line = str(trial.get_error()).strip().rpartition("\n")[2]
        error = f"It was cut off, and a rerun takes it up again: {last_line}"
        self._study.record_result(known.number, Progress(curve=known.curve, model=known.model, error=error))
