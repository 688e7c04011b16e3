"""What a model folder gets once its weights are final: int8 ranges, a confidence estimate and a card."""

import functools

from ray_caption.artifacts.model_card import Findings, has_card, write_card
from ray_caption.artifacts.model_folder import CONFIDENCE_FILE, load_model
from ray_caption.artifacts.training_run import MODEL_FOLDER
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.finishing.calibration import RunOnWorker, add_calibration
from ray_caption.training.finishing.confidence import fit_confidence
from ray_caption.training.loop.replay import share_kept
from ray_caption.training.runs.resume import place_phases, stored_run


def finish_model(
    workdir: WorkDir, task: TrainingTask, run_on_worker: RunOnWorker, trained_in: str | None = None
) -> None:
    """Add whatever the model in the task's folder still lacks. `trained_in` is its run's folder, if that is another."""
    folder = files.join(task.folder, MODEL_FOLDER)
    model = load_model(folder)
    if not model.tuned_backbone():
        add_calibration(workdir, task, run_on_worker)
    if not len(task.validation):
        log.warning("This model's captions will have no confidence, which is fitted on validation images.")
    elif not model.confidence:
        confidence = run_on_worker(functools.partial(fit_confidence, model, task))
        files.write_bytes(files.join(folder, CONFIDENCE_FILE), confidence)
    if not has_card(folder, model):
        first_run = stored_run(place_phases(trained_in or task.folder, task.run.train)[0])
        can_compare = not (task.replays_a_stand_in or model.tuned_backbone() or model.description.is_its_start)
        kept = run_on_worker(functools.partial(share_kept, model, task)) if task.replayed and can_compare else None
        write_card(folder, model, Findings(len(task.validation), first_run.cider_at_start if first_run else None, kept))
