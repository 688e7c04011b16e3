"""All that a training worker is given. The grids stay in storage; the rest is small."""

from dataclasses import dataclass

from ray_caption.learning.grid_store import GridStore, Indices
from ray_caption.learning.history import TrainingRun
from ray_caption.models.folder import ModelDescription


@dataclass(frozen=True)
class TrainingTask:
    run: TrainingRun
    folder: str
    description: ModelDescription
    extractor: bytes
    store: GridStore
    captions: list[list[str]]
    topics: Indices
    """(images, m) word ids."""
    training: Indices
    validation: Indices
