"""All that a training worker is given. The grids stay in storage; the rest is small."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.artifacts.model_folder import ModelDescription, StoredModel
from ray_caption.artifacts.name_list import NameList
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.models.copying import Subjects
from ray_caption.training.data.stores import Indices, InputStore


@dataclass(frozen=True)
class TrainingTask:
    """One run. `uris`, `captions`, `topics`, `weights` and `store` have an entry for each image."""

    run: TrainingRun
    folder: str
    description: ModelDescription
    extractor: bytes | None
    store: InputStore
    uris: list[str]
    captions: list[list[str]]
    topics: Indices
    """(images, m) word ids."""
    weights: NDArray[np.float64]
    """Of each image's loss. Their mean over the training images is 1."""
    training: Indices
    validation: Indices
    initial: bytes | None = None
    """Some of the decoder's first weights."""
    replayed: StoredModel | None = None
    """The model of `train.start_from`, if it can tell what it knows. It then has a confidence and an extractor."""
    backbone: BackboneFiles | None = None
    """The backbone that is or was fine-tuned. The store then holds pixels."""
    is_first: bool = True
    """It follows no earlier phase."""
    name_list: NameList | None = None
    subjects: Subjects | None = None
    """Each image's name in that list, for a model that copies names."""
    until: int | None = None
    """Pause after this epoch."""

    @property
    def replays_a_stand_in(self) -> bool:
        """The bundled start was replaced. Of `replayed`'s confidence, only the clusters then fit its weights."""
        return self.replayed is not None and self.initial is None
