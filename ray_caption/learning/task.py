"""All that a training worker is given. The grids stay in storage; the rest is small."""

from dataclasses import dataclass

from ray_caption.learning.grid_store import Indices, Store
from ray_caption.learning.history import TrainingRun
from ray_caption.models.backbone_files import BackboneFiles
from ray_caption.models.folder import ModelDescription


@dataclass(frozen=True)
class TrainingTask:
    run: TrainingRun
    folder: str
    description: ModelDescription
    extractor: bytes | None
    store: Store
    uris: list[str]
    captions: list[list[str]]
    topics: Indices
    """(images, m) word ids."""
    training: Indices
    validation: Indices
    initial: bytes | None = None
    """Some of the decoder's first weights."""
    backbone: BackboneFiles | None = None
    """The backbone that is or was fine-tuned. The store then holds pixels."""
    until: int | None = None
    """Pause after this epoch."""
