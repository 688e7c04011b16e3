"""The record of a training run, `run.json`. Free of torch, so that `status` is quick."""

from pydantic import BaseModel

from ray_caption.settings import ModelSettings, TrainSettings
from ray_caption.storage.documents import Document

RUN_FILE, CHECKPOINT_FILE, MODEL_FOLDER = "run.json", "checkpoint.safetensors", "model"


class Epoch(BaseModel):
    loss: float
    cider: float | None
    """None without validation images."""
    validated: int
    seconds: float
    waiting_seconds: float = 0
    """The part of `seconds` that the first worker spent waiting for input."""


class TrainingRun(Document):
    """A run's settings, and each epoch that it has finished."""

    data: str
    """A fingerprint of the captions, vocabulary, grids and topics."""
    topic_set: str = ""
    model: ModelSettings
    train: TrainSettings
    epochs: list[Epoch] = []  # noqa: RUF012 - pydantic copies defaults

    @property
    def best_epoch(self) -> int:
        """Counted from 1. The later epoch wins a tie, so without validation images it is the last."""
        return max(range(1, len(self.epochs) + 1), key=lambda n: (self.epochs[n - 1].cider or 0, n), default=0)

    @property
    def finished(self) -> bool:
        return len(self.epochs) >= min(self.train.epochs, self.best_epoch + self.train.patience)
