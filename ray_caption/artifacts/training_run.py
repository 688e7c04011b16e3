"""The record of a training run, `run.json`. Free of torch, so that `status` is quick."""

from typing import Literal, Self

from pydantic import BaseModel

from ray_caption.artifacts import migrations
from ray_caption.artifacts.model_folder import DESCRIPTION_FILE
from ray_caption.artifacts.stored_settings import StoredDecoder, StoredTraining
from ray_caption.storage import files
from ray_caption.storage.documents import Document

RUN_FILE, CHECKPOINT_FILE, MODEL_FOLDER = "run.json", "checkpoint.safetensors", "model"
SET_ASIDE_FOLDER = "best_epoch"
"""A run's own model, once a better one from another phase has taken MODEL_FOLDER."""
CURVES_FOLDER, SEARCH_FILE = "tensorboard", "search.json"
PAUSE_FILE = "_ray/pause"
"""While it exists, the workers stop at the end of an epoch."""
HOW_TO_RESTART = "Use another `name`, or start again with `overwrite=True`."

PhaseName = Literal["frozen", "fine_tuned", "self_critical"]
EPOCHS_SETTING: dict[PhaseName, str] = {
    "frozen": "epochs",
    "fine_tuned": "fine_tune_epochs",
    "self_critical": "self_critical_epochs",
}


def own_model_folder(run_folder: str) -> str:
    """Where this run's own best model is, or will be."""
    set_aside = files.join(run_folder, SET_ASIDE_FOLDER)
    return set_aside if files.stat(files.join(set_aside, DESCRIPTION_FILE)) else files.join(run_folder, MODEL_FOLDER)


class Epoch(BaseModel):
    """The figures of one finished epoch."""

    loss: float
    reward: float | None = None
    """The mean CIDEr-D of the sampled captions, in the self-critical phase."""
    cider: float | None
    """None without validation images."""
    validated: int
    seconds: float
    waiting_seconds: float = 0
    """The part of `seconds` that the first worker spent waiting for input."""


class Stretch(BaseModel):
    """A part of an epoch in which the images were dealt out in one way."""

    workers: int
    batch_size: int
    share: float = 0
    """Of the whole epoch, at the stretch's end."""

    def steps_done(self, steps: int) -> int:
        return round(self.share * steps)


class EpochProgress(BaseModel):
    """Sums over the part of an epoch that is done."""

    share: float = 0
    stretches: list[Stretch] = []
    """They tell which images are done, whatever the workers and the batch size of the next call."""
    loss: float = 0
    words: float = 0
    reward: float = 0
    seconds: float = 0

    def stretches_with(self, workers: int, batch_size: int) -> list[Stretch]:
        """Those so far, and last the one that goes on. Progress without a record of its stretches counts as that."""
        current = Stretch(workers=workers, batch_size=batch_size)
        if not self.stretches or (self.stretches[-1].workers, self.stretches[-1].batch_size) == (workers, batch_size):
            return [*self.stretches[:-1], current.model_copy(update={"share": self.share})]
        return [*self.stretches, current]


class TrainingRun(Document):
    """A run's settings, and each epoch that it has finished."""

    MIGRATIONS = migrations.RUN

    data: str
    """A fingerprint of the captions, vocabulary, grids and topics."""
    topic_set: str = ""
    phase: PhaseName = "frozen"
    model: StoredDecoder
    train: StoredTraining
    chosen: list[str] = []  # noqa: RUF012
    """The settings that someone gave, with dotted keys. The run keeps the others, even if their defaults change."""
    epochs: list[Epoch] = []  # noqa: RUF012 - pydantic copies defaults
    under_way: EpochProgress = EpochProgress()
    cider_at_start: float | None = None
    """With `train.start_from`, the score before the first step."""
    compared: bool = False
    """The chain's best model has been chosen since this run's last epoch."""

    def with_progress_of(self, other: "TrainingRun") -> Self:
        progress = {"epochs": [*other.epochs], "under_way": other.under_way, "cider_at_start": other.cider_at_start}
        return self.model_copy(update=progress | {"compared": other.compared})

    @property
    def planned_epochs(self) -> int:
        return getattr(self.train, EPOCHS_SETTING[self.phase])

    @property
    def best_epoch(self) -> int:
        """Counted from 1. The later epoch wins a tie, so without validation images it is the last."""
        return max(range(1, len(self.epochs) + 1), key=lambda n: (self.epochs[n - 1].cider or 0, n), default=0)

    @property
    def best_cider(self) -> float | None:
        return self.epochs[self.best_epoch - 1].cider if self.epochs else None

    @property
    def start_is_best(self) -> bool:
        return (self.cider_at_start or 0) > (self.best_cider or 0)

    @property
    def finished(self) -> bool:
        return len(self.epochs) >= min(self.planned_epochs, self.best_epoch + self.train.patience)
