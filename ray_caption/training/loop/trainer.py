"""The training loop of every phase and every trial. Each worker runs it; the first one also reports and saves."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ray_caption.artifacts.model_folder import DESCRIPTION_FILE, ModelDescription, StoredModel
from ray_caption.artifacts.training_run import (
    CHECKPOINT_FILE,
    CURVES_FOLDER,
    PAUSE_FILE,
    RUN_FILE,
    Epoch,
    EpochProgress,
    TrainingRun,
    own_model_folder,
)
from ray_caption.errors import RayCaptionError
from ray_caption.models.devices import float_type, type_name
from ray_caption.storage import files
from ray_caption.training.data.stores import Indices
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.data.windows import (
    EpochPlan,
    TimedReader,
    Window,
    WindowReader,
    ordered_windows,
    plan_epoch,
    stream_batches,
)
from ray_caption.training.loop import collectives
from ray_caption.training.loop.checkpoint import restore_checkpoint, save_checkpoint
from ray_caption.training.loop.networks import build_networks
from ray_caption.training.loop.phases import PHASES
from ray_caption.training.loop.replay import Replay
from ray_caption.training.loop.schedule import lr_at, set_lr
from ray_caption.training.loop.step import TrainStep, make_optimizer
from ray_caption.training.loop.tensorboard import TensorBoardWriter
from ray_caption.training.loop.validation import VALIDATION_BATCH, validate

_LOG_INTERVAL = 20  # A look at the loss makes the host wait for the GPU.


class TrainerCallbacks(NamedTuple):
    """How rank 0 reports to the driver."""

    on_start: Callable[[str], None]
    """Takes the precision, which only a worker can choose."""
    on_step: Callable[[int, int], None]
    """Takes the steps done and the steps in all."""
    on_epoch: Callable[[TrainingRun], None]


def train_model(task: TrainingTask, reader: WindowReader, device: torch.device, callbacks: TrainerCallbacks) -> None:
    """Train from the folder's checkpoint, or from the start, until the run is finished or reaches `task.until`."""
    trainer = Trainer(task, device, callbacks)
    run, settings = trainer.run, task.run.train
    rank, world_size = collectives.rank(), collectives.world_size()
    epochs_left = range(len(run.epochs), min(run.planned_epochs, task.until or run.planned_epochs))
    plans: list[EpochPlan] = []
    for epoch in epochs_left:
        progress = EpochProgress() if plans else run.under_way
        stretches = progress.stretches_with(world_size, settings.batch_size)
        plans.append(plan_epoch(task.store, task.training, (settings.seed, epoch), stretches, rank))
    validation = ordered_windows(np.array_split(task.validation, world_size)[rank], VALIDATION_BATCH)
    has_start = task.is_first and bool(settings.start_from)
    validates_start = has_start and not run.epochs and not run.under_way.share

    # One stream serves all the epochs, so the next window is always on its way.
    windows = list(validation) if validates_start else []
    for plan in plans:
        windows += plan.windows + validation
    timed_reader = TimedReader(reader)
    stream = stream_batches(task.store, windows, timed_reader, device)

    def batches_of(part: list[Window]) -> Iterator[tuple[Indices, Tensor]]:
        return itertools.islice(stream, sum(map(len, part)))

    if validates_start:
        run.cider_at_start, _ = validate(trainer.networks, task, batches_of(validation), trainer.validation_dtype)
    if has_start and task.initial and rank == 0 and (run.start_is_best or not run.epochs):
        trainer.keep_start()
    for plan in plans:
        if run.finished:
            break
        timed_reader.seconds = 0
        trainer.train_epoch(batches_of(plan.windows), plan)
        cider, validated = validate(trainer.networks, task, batches_of(validation), trainer.validation_dtype)
        trainer.end_epoch(cider, validated, timed_reader.seconds)
        # Rank 0 decides, so that all ranks stop after the same epoch.
        pause_requested = rank == 0 and files.stat(files.join(task.folder, PAUSE_FILE)) is not None
        if collectives.broadcast(pause_requested):
            break
    if rank == 0:
        run.save(files.join(task.folder, RUN_FILE))


class Trainer:
    """One worker's networks and optimiser, and the run's record. Rank 0 also logs, and writes the checkpoints."""

    def __init__(self, task: TrainingTask, device: torch.device, callbacks: TrainerCallbacks) -> None:
        self._task, self._device, self._callbacks = task, device, callbacks
        self._phase = PHASES[task.run.phase]
        settings = task.run.train
        dtype = collectives.common_float_type(float_type(settings.precision, device))
        # A CPU compiles a bfloat16 kernel for each new shape, and a search's batch keeps shrinking.
        self.validation_dtype = dtype if device.type == "cuda" else torch.float32
        torch.manual_seed(settings.seed)
        self.networks = build_networks(task, device)
        optimizer = make_optimizer(self.networks.trained, settings)
        self._train_step = TrainStep(self.networks.trained, optimizer, settings, dtype, not self._phase.has_reward)
        restored = restore_checkpoint(files.join(task.folder, CHECKPOINT_FILE), self._train_step) or task.run
        self.run = task.run.with_progress_of(restored)
        self._schedule, self._model_folder = self._phase.schedule(settings), own_model_folder(task.folder)
        self._objective = self._phase.objective(task, self.networks.model, dtype)
        self._replay = Replay.of(task, device) if self._phase.replays and settings.replay else None
        self._tensorboard = TensorBoardWriter(files.join(task.folder, CURVES_FOLDER))
        self._last_saved = self._last_logged = time.monotonic()
        if collectives.rank() == 0:
            callbacks.on_start(type_name(dtype))

    def keep_start(self) -> None:
        """The starting model is epoch 0: it is the run's model until an epoch validates as well."""
        start = build_networks(replace(self._task, backbone=None), torch.device("cpu"))
        self._save_model(start.to_stored(self.run.cider_at_start), epoch=0)

    def train_epoch(self, batches: Iterable[tuple[Indices, Tensor]], plan: EpochPlan) -> None:
        settings, epoch, networks, steps = self.run.train, len(self.run.epochs), self.networks, plan.steps
        networks.trained.train()
        totals = torch.zeros(2, device=self._device)  # The loss and the words since the last log
        recent: list[tuple[Indices, float]] = []
        for step, (images, inputs) in enumerate(batches, plan.steps_done):
            # Seeding each step anew makes a resumed run draw what an unbroken one would have.
            random = np.random.default_rng((settings.seed, epoch, step, collectives.rank()))
            torch.manual_seed(int(random.integers(2**62)))
            rate = lr_at(epoch + step / steps, self._schedule)
            set_lr(self._train_step.optimizer, rate)
            if self._task.is_first and not settings.start_from:
                networks.model.decoder.warm_up(epoch + step / steps, settings)
            batch = self._objective(images, inputs if self._phase.trains_backbone else networks.grids(inputs))
            replay_loss = functools.partial(self._replay.loss, networks.model, inputs) if self._replay else None
            totals += self._train_step(batch, replay_loss)
            recent.append((images, batch.reward))
            if (step + 1) % (_LOG_INTERVAL if settings.checkpoint_minutes else 1) == 0 or step + 1 == steps:
                self._log_and_checkpoint(collectives.all_reduce_sum(totals), recent, step + 1, steps, rate)
                totals, recent = torch.zeros_like(totals), []
            if collectives.rank() == 0:
                self._callbacks.on_step(epoch * steps + step + 1, self.run.planned_epochs * steps)

    def _log_and_checkpoint(
        self, totals: Tensor, recent: list[tuple[Indices, float]], done: int, steps: int, rate: float
    ) -> None:
        """Check the last few steps, note them, and write a checkpoint if one is due."""
        loss, words = totals.tolist()
        before, now = self.run.under_way, time.monotonic()
        if not (math.isfinite(loss) and self._train_step.weights_are_finite()):
            self._explain_divergence(np.concatenate([images for images, _ in recent]), done, rate)
        reward = float(np.mean(collectives.all_gather([reward for _, reward in recent])))
        stretches = before.stretches_with(collectives.world_size(), self.run.train.batch_size)
        stretches[-1].share = done / steps
        self.run.under_way = EpochProgress(
            share=done / steps,
            stretches=stretches,
            loss=before.loss + loss,
            words=before.words + words,
            reward=before.reward + reward * len(recent) / steps,
            seconds=before.seconds + now - self._last_logged,
        )
        self._last_logged = now
        if collectives.rank() == 0:
            measure = {"train/reward": reward} if self._phase.has_reward else {"train/loss": loss / words}
            self._tensorboard.add(self._images_seen(), {**measure, "train/learning_rate": rate})
            if done < steps and now - self._last_saved >= 60 * self.run.train.checkpoint_minutes:
                self._save()

    def end_epoch(self, score: float | None, validated: int, waiting_seconds: float) -> None:
        run, whole, now = self.run, self.run.under_way, time.monotonic()
        epoch = Epoch(
            loss=whole.loss / whole.words,
            reward=whole.reward if self._phase.has_reward else None,
            cider=score,
            validated=validated,
            seconds=whole.seconds + now - self._last_logged,
            waiting_seconds=waiting_seconds,
        )
        run.epochs.append(epoch)
        run.under_way, run.compared, self._last_logged = EpochProgress(), False, now
        if collectives.rank() == 0:
            self._tensorboard.add(self._images_seen(), {"validation/CIDEr": score})
            # The checkpoint marks the epoch as done, so it is written after the model.
            if run.best_epoch == len(run.epochs) and not (run.start_is_best and self._holds_start()):
                self._save_model(self.networks.to_stored(score), len(run.epochs))
            self._save()
            self._callbacks.on_epoch(run)

    def _holds_start(self) -> bool:
        held = ModelDescription.find(files.join(self._model_folder, DESCRIPTION_FILE))
        return held is not None and held.is_its_start

    def _save_model(self, model: StoredModel, epoch: int) -> None:
        described = model.description.model_copy(
            update={"training": model.description.training | {"best_epoch": epoch}}
        )
        replace(model, description=described).save(self._model_folder)

    def _images_seen(self) -> int:
        return round((len(self.run.epochs) + self.run.under_way.share) * len(self._task.training))

    def _save(self) -> None:
        save_checkpoint(files.join(self._task.folder, CHECKPOINT_FILE), self._train_step, self.run)
        self.run.save(files.join(self._task.folder, RUN_FILE))
        self._tensorboard.flush()
        self._last_saved = time.monotonic()

    def _explain_divergence(self, images: Indices, step: int, rate: float) -> NoReturn:
        task, run = self._task, self.run
        finite = np.isfinite(task.store.select(images).read()).reshape(len(images), -1).all(axis=1)
        bad = [task.uris[image] for share in collectives.all_gather(images[~finite]) for image in share]
        if bad:
            cause = f"The grid of {bad[0]} is not finite: extract again in bfloat16."
        else:
            setting = self._phase.rate_setting
            cause = f"The inputs are sound, so the rate of {rate:.2g} blew the weights up: lower train.{setting}."
        best = f" The model of epoch {0 if self._holds_start() else run.best_epoch} is kept in {self._model_folder}."
        raise RayCaptionError(
            f"The loss became NaN or infinite by step {step} of epoch {len(run.epochs) + 1}. {cause}"
            + (best if run.epochs else "")
        )
