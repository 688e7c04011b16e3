"""Photos as a store, for fine-tuning: they are read and decoded anew each epoch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ray_caption.batch.loading import load_pixels
from ray_caption.errors import InputError
from ray_caption.learning.grid_store import Indices
from ray_caption.models.backbone_files import Preprocessing


@dataclass(frozen=True)
class PixelStore:
    uris: list[str]
    preprocessing: Preprocessing

    def groups(self, indices: Indices) -> Indices:
        return indices

    def select(self, indices: Indices) -> "PixelStore":
        return PixelStore([self.uris[index] for index in indices], self.preprocessing)

    @property
    def nbytes(self) -> int:
        return len(self.uris) * self.preprocessing.size**2 * 3

    def read(self) -> NDArray[np.uint8]:
        pixels, errors = load_pixels(self.uris, self.preprocessing)
        if errors:
            raise InputError(f"Fine-tuning needs every photo that was extracted. {errors[0]}")
        return pixels
