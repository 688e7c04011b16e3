"""The models that batch actors run: pixels in, Arrow columns out."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.errors import RayCaptionError
from ray_caption.inference.engine import Engine
from ray_caption.inference.grids import grid_encoder
from ray_caption.models.backbone_files import BackboneFiles
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.devices import float_type, half_type
from ray_caption.models.folder import StoredModel
from ray_caption.models.topic_extractor import STORED_TOPICS, best_topics
from ray_caption.progress import log
from ray_caption.settings import DecodingSettings
from ray_caption.storage.tables import list_column


def word_lists(words: Sequence[str], indices: Tensor) -> pa.Array:
    return list_column(pa.array(words, pa.string()).take(indices.flatten().cpu().numpy()), indices.shape[1])


class _Columns(ABC):
    def __init__(self, engine: Engine, backbone: BackboneFiles, calibration: bytes | None) -> None:
        torch.set_num_threads(engine.threads)
        self._encode = grid_encoder(backbone, engine, calibration)
        self._most_images = sys.maxsize

    @abstractmethod
    def compute(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]: ...

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]:
        """The batch halves until it fits the GPU's memory, and stays that size."""
        while True:
            size = min(self._most_images, len(pixels))
            try:
                parts = [self.compute(pixels[start : start + size]) for start in range(0, len(pixels), size)]
                return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}
            except torch.OutOfMemoryError:
                if size == 1:
                    raise RayCaptionError("The GPU has no room for even one image. Use fewer --workers.") from None
                self._most_images = size // 2
                log.warning("The GPU ran out of memory, so the batch size is now %d", self._most_images)


class FeatureColumns(_Columns):
    """Grids, and topics too when there is a model."""

    def __init__(self, engine: Engine, backbone: BackboneFiles, model: StoredModel | None) -> None:
        super().__init__(engine, backbone, calibration=None)
        self._model = CaptioningModel.from_stored(model).to(engine.device) if model else None

    def compute(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]:
        grids = self._encode(pixels)
        columns = {
            "grid": pa.array(map(np.ndarray.tobytes, grids.cpu().numpy()), pa.binary()),
            "shape": pa.repeat(pa.scalar(grids.shape[1:], pa.list_(pa.int32())), len(grids)),
        }
        if self._model:
            scores, topics = best_topics(self._model.extractor(grids.float()), STORED_TOPICS)
            columns["topics"] = word_lists(self._model.topic_words, topics)
            columns["topic_scores"] = list_column(pa.array(scores.flatten().cpu().numpy()), scores.shape[1])
        return columns


class CaptionColumns(_Columns):
    def __init__(self, engine: Engine, backbone: BackboneFiles, model: StoredModel, decoding: DecodingSettings) -> None:
        super().__init__(engine, backbone, model.calibration)
        device = torch.device(engine.device)
        # Beside an int8 backbone, a float32 decoder would be a large part of the time.
        self._dtype = half_type(device) if engine.precision == "int8" else float_type(engine.precision, device)
        self._model = CaptioningModel.from_stored(model).to(device, self._dtype)
        self._decoding = decoding

    def compute(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]:
        found, topics = self._model.caption(self._encode(pixels).to(self._dtype), self._decoding)
        kept = 1 + self._decoding.alternatives
        text = self._model.vocabulary.text
        texts = [[text(ids) for ids in beams] for beams in found.tokens[:, :kept].tolist()]
        return {
            "caption": pa.array([best for best, *_ in texts], pa.string()),
            "score": pa.array(found.mean_log_probability()[:, 0].cpu().numpy()),
            "topics": word_lists(self._model.topic_words, topics),
            "alternatives": pa.array([list(filter(None, others)) for _, *others in texts], pa.list_(pa.string())),
        }
