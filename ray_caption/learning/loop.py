"""The training loop. Every worker runs it; the first one also reports and saves."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.errors import RayCaptionError
from ray_caption.learning import team
from ray_caption.learning.batches import encode_caption, make_batch
from ray_caption.learning.checkpoint import restore_checkpoint, save_checkpoint
from ray_caption.learning.fine_tuning import WithBackbone
from ray_caption.learning.grid_store import Indices
from ray_caption.learning.history import CHECKPOINT_FILE, MODEL_FOLDER, RUN_FILE, Epoch, TrainingRun
from ray_caption.learning.schedule import rate_after, set_rate
from ray_caption.learning.step import Learner
from ray_caption.learning.task import TrainingTask
from ray_caption.learning.windows import Feed, TimedFeed, Window, ordered_windows, shuffled_windows, stream_batches
from ray_caption.metrics.scores import cider
from ray_caption.models.backbone import Backbone
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.devices import float_type, type_name
from ray_caption.settings import DecodingSettings, TrainSettings
from ray_caption.storage import files

_VALIDATION_BATCH = 50


class Reporter(NamedTuple):
    on_start: Callable[[str], None]
    """Takes the precision, which only a worker can choose."""
    on_step: Callable[[int, int], None]
    """Takes the steps done and the steps in all."""
    on_epoch: Callable[[TrainingRun], None]


def train_model(task: TrainingTask, feed: Feed, device: torch.device, report: Reporter) -> None:
    """Train from the folder's checkpoint, or from the start, until the run is finished."""
    settings = task.run.train
    torch.manual_seed(settings.seed)
    model, trained = _build(task, device)
    optimizer = _optimizer(trained, settings)
    restored = restore_checkpoint(files.join(task.folder, CHECKPOINT_FILE), trained, optimizer)
    run = task.run.model_copy(update={"epochs": restored.epochs if restored else []})
    dtype = float_type(settings.precision, device)
    learn = Learner(trained, optimizer, settings, dtype)
    if team.rank() == 0:
        report.on_start(type_name(dtype))
    captions = [
        [encode_caption(text, model.vocabulary, settings.max_words) for text in texts] for texts in task.captions
    ]

    # One stream serves all the epochs, so the next window is always on its way.
    validation = ordered_windows(np.array_split(task.validation, team.size())[team.rank()], _VALIDATION_BATCH)
    plans = {epoch: _plan_epoch(task, epoch) for epoch in range(len(run.epochs), settings.epochs)}
    windows, timed = [window for plan in plans.values() for window in plan + validation], TimedFeed(feed)
    stream = stream_batches(task.store, windows, timed, device)

    for epoch, plan in plans.items():
        if run.finished:
            break
        started, steps, timed.seconds = time.monotonic(), sum(map(len, plan)), 0
        # Seeding each epoch anew makes a resumed run drop out what an unbroken one would have.
        torch.manual_seed(int(np.random.default_rng((settings.seed, epoch, team.rank())).integers(2**62)))
        trained.train()
        totals = torch.zeros(2, device=device)
        for step, (images, grids) in enumerate(itertools.islice(stream, steps), epoch * steps):
            set_rate(optimizer, rate_after(step / steps, settings))
            batch = make_batch(grids, torch.tensor(task.topics[images]), [captions[image] for image in images])
            totals += learn(batch)
            if team.rank() == 0:
                report.on_step(step + 1, settings.epochs * steps)
        loss, words = team.add_up(totals).tolist()
        if not np.isfinite(loss):
            raise RayCaptionError(f"The loss became {loss} in epoch {epoch + 1}. Lower train.learning_rate.")
        score, validated = _validate(model, trained, task, itertools.islice(stream, sum(map(len, validation))))
        times = {"seconds": time.monotonic() - started, "waiting_seconds": timed.seconds}
        run.epochs.append(Epoch(loss=loss / words, cider=score, validated=validated, **times))
        if team.rank() == 0:
            _save(task.folder, model, trained, optimizer, run)
            report.on_epoch(run)
    if team.rank() == 0:
        run.save(files.join(task.folder, RUN_FILE))


def _build(task: TrainingTask, device: torch.device) -> tuple[CaptioningModel, nn.Module]:
    """The model, and what is trained: its decoder, with the backbone when that is fine-tuned."""
    model = CaptioningModel(task.description).to(device)
    if model.extractor and task.extractor:
        model.extractor.load_state_dict(safetensors.torch.load(task.extractor))
    if task.initial:
        own, initial = model.decoder.state_dict(), safetensors.torch.load(task.initial)
        model.decoder.load_state_dict(own | {k: v for k, v in initial.items() if k in own and own[k].shape == v.shape})
    if task.backbone is None:
        return model, model.decoder
    return model, WithBackbone(Backbone(task.backbone), model.decoder, task.run.train.fine_tune_layers).to(device)


def _optimizer(trained: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(trained.parameters(), foreach=True)
    return torch.optim.Adam(trained.parameters(), betas=settings.betas, fused=True)


def _plan_epoch(task: TrainingTask, epoch: int) -> list[Window]:
    settings = task.run.train
    seed = (settings.seed, epoch)
    return shuffled_windows(task.store, task.training, settings.batch_size, seed, team.rank(), team.size())


@torch.inference_mode()
def _validate(
    model: CaptioningModel, trained: nn.Module, task: TrainingTask, batches: Iterable[tuple[Indices, Tensor]]
) -> tuple[float | None, int]:
    """CIDEr over every worker's share of the validation images, and their number."""
    trained.eval()
    mine: dict[int, str] = {}
    for images, inputs in batches:
        grids = trained.backbone(inputs) if isinstance(trained, WithBackbone) else inputs
        found = model.caption(grids, DecodingSettings(), torch.tensor(task.topics[images], device=grids.device))
        mine.update(zip(images.tolist(), map(model.vocabulary.text, found.tokens[:, 0].tolist()), strict=True))
    written = {image: text for share in team.gather(mine) for image, text in share.items()}
    if not written:
        return None, 0
    # One worker's figure is used by all, so that they cannot disagree about when to stop.
    score = cider(list(written.values()), [task.captions[image] for image in written]) if team.rank() == 0 else None
    return team.gather(score)[0], len(written)


def _save(
    folder: str, model: CaptioningModel, trained: nn.Module, optimizer: torch.optim.Optimizer, run: TrainingRun
) -> None:
    # The checkpoint marks the epoch as done, so it is written after the model.
    if run.best_epoch == len(run.epochs):
        score = run.epochs[-1].cider
        tuned = trained.backbone.network if isinstance(trained, WithBackbone) else None
        model.to_stored({} if score is None else {"val_CIDEr": score}, tuned).save(files.join(folder, MODEL_FOLDER))
    save_checkpoint(files.join(folder, CHECKPOINT_FILE), trained, optimizer, run)
    run.save(files.join(folder, RUN_FILE))
