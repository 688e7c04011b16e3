"""The corpus joined to its stored grids, which is what `topics` and `train` learn from."""

from dataclasses import astuple, dataclass

import numpy as np

from ray_caption.artifacts.provenance import runs_with_swaps
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.datasets.corpus import CorpusImage
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.storage.documents import fingerprint
from ray_caption.training.data.stores import GridStore, Indices, locate_grids


@dataclass(frozen=True)
class Examples:
    """The corpus's images that have a grid. `images`, `store` and `versions` are in the same order."""

    images: list[CorpusImage]
    store: GridStore
    versions: dict[str, str]
    unreadable: list[str]
    swaps: list[str]
    """The runs of `extract` that replaced a grid whose version stayed the same."""

    def in_split(self, split: str) -> Indices:
        return np.flatnonzero([image.split == split for image in self.images])

    def fingerprint(self) -> str:
        return fingerprint(list(map(astuple, self.images)), self.versions, *self.swaps)

    def warn_of_unreadable(self) -> None:
        if self.unreadable:
            log.warning(
                "left out %s, such as %s", counted(len(self.unreadable), "unreadable image"), self.unreadable[0]
            )


def load_examples(workdir: WorkDir, features_id: str) -> Examples:
    corpus = workdir.corpus()
    located = locate_grids(workdir.features(features_id), [image.uri for image in corpus])
    missing = len(corpus) - len(located.versions) - len(located.failed)
    if missing:
        raise InputError(
            f"{workdir.path} lacks features for {counted(missing, 'image')}. Run: ray-caption extract {workdir.path}"
        )
    images = [image for image in corpus if image.uri in located.versions]
    if not any(image.split == "train" for image in images):
        raise InputError(f"{workdir.path} has no readable training images. Prepare it with a dataset that has some.")
    swaps = runs_with_swaps(workdir.features(features_id).folder)
    return Examples(images, located.store, located.versions, located.failed, swaps)
