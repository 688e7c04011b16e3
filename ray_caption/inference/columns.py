"""The models that batch actors run: pixels in, Arrow columns out."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.inference.grids import GridEncoder
from ray_caption.models.backbone_files import BackboneFiles
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.folder import StoredModel
from ray_caption.models.topic_extractor import STORED_TOPICS, best_topics
from ray_caption.settings import DecodingSettings
from ray_caption.storage.tables import list_column


def word_lists(words: Sequence[str], indices: Tensor) -> pa.Array:
    return list_column(pa.array(words, pa.string()).take(indices.flatten().cpu().numpy()), indices.shape[1])


class FeatureColumns:
    """Grids, and topics too when there is a model."""

    def __init__(self, device: torch.device, backbone: BackboneFiles, model: StoredModel | None) -> None:
        self._encode = GridEncoder(backbone, device)
        self._model = CaptioningModel.from_stored(model).to(device) if model else None

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]:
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


class CaptionColumns:
    def __init__(
        self, device: torch.device, backbone: BackboneFiles, model: StoredModel, decoding: DecodingSettings
    ) -> None:
        self._encode = GridEncoder(backbone, device)
        self._model = CaptioningModel.from_stored(model).to(device)
        self._decoding = decoding

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8]) -> dict[str, pa.Array]:
        found, topics = self._model.caption(self._encode(pixels).float(), self._decoding)
        kept = 1 + self._decoding.alternatives
        text = self._model.vocabulary.text
        texts = [[text(ids) for ids in beams] for beams in found.tokens[:, :kept].tolist()]
        return {
            "caption": pa.array([best for best, *_ in texts], pa.string()),
            "score": pa.array(found.mean_log_probability()[:, 0].cpu().numpy()),
            "topics": word_lists(self._model.topic_words, topics),
            "alternatives": pa.array([list(filter(None, others)) for _, *others in texts], pa.list_(pa.string())),
        }
