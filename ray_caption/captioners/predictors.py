"""The models that batch actors run: pixels in, Arrow columns out."""

import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.batch.devices import GPU_BATCH, DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import GridEncoder, grid_encoder
from ray_caption.captioners.encoding.overlap import one_ahead
from ray_caption.config.settings import DecodingSettings, TopicSettings
from ray_caption.errors import RayCaptionError
from ray_caption.models.captioning_model import CaptioningModel, topic_ids
from ray_caption.models.confidence import Confidence
from ray_caption.models.decoders.interface import replay
from ray_caption.models.devices import float_type
from ray_caption.models.search.beam_search import Hypotheses, beam_search
from ray_caption.models.search.ensemble import Ensemble
from ray_caption.models.search.sampling import sample
from ray_caption.models.topic_extractor import best_topics
from ray_caption.progress import log
from ray_caption.storage.tables import ErrorKind, list_column
from ray_caption.text.names import NameSpeller
from ray_caption.text.tokens import sentence_case
from ray_caption.text.vocabulary import UNKNOWN

if TYPE_CHECKING:
    from ray_caption.datasets.topic_files import GivenTopics

_STORED_TOPICS = TopicSettings().keep


def word_lists(words: Sequence[str], indices: Tensor) -> pa.Array:
    return list_column(pa.array(words, pa.string()).take(indices.flatten().cpu().numpy()), indices.shape[1])


def _overflows(grids: Sequence[Tensor]) -> dict[str, pa.Array]:
    """The error columns, for images with a grid that is not finite."""
    finite = torch.stack([each.isfinite().flatten(1).all(dim=1) for each in grids]).all(dim=0).tolist()
    error = "The backbone overflowed on it. Run again with --precision float32 and --retry-failed."
    return {
        name: pa.array([None if is_fine else text for is_fine in finite], pa.string())
        for name, text in {"error": error, "error_kind": ErrorKind.NOT_FINITE.value}.items()
    }


def _unit_means(grids: Tensor) -> pa.Array:
    vectors = torch.nn.functional.normalize(grids.float().mean(dim=1), dim=1)
    return list_column(pa.array(vectors.flatten().cpu().numpy()), vectors.shape[1])


Grids = dict[str, Tensor]
"""A batch's grids, by the id of the backbone."""


class _TorchPredictor(ABC):
    def __init__(self, device_config: DeviceConfig) -> None:
        torch.set_num_threads(device_config.threads)
        self._device = torch.device(device_config.device)
        on_gpu = self._device.type == "cuda"
        self._most_images = device_config.batch_size or (GPU_BATCH if on_gpu else sys.maxsize)
        self._backbone_stream = torch.cuda.Stream(self._device) if on_gpu else None
        self._encoders: dict[str, GridEncoder] = {}

    def encode(self, pixels: NDArray[np.uint8]) -> Grids:
        return {key: encode(pixels) for key, encode in self._encoders.items()}

    @abstractmethod
    def compute(self, by_backbone: Grids, pixels: NDArray[np.uint8], uris: Sequence[str]) -> dict[str, pa.Array]: ...

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8], uris: Sequence[str] = ()) -> dict[str, pa.Array]:
        """The batch halves until it fits the GPU's memory, and stays that size."""
        while True:
            size = min(self._most_images, len(pixels))
            try:
                return self._in_batches(pixels, uris, size)
            except torch.OutOfMemoryError:
                if size == 1:
                    raise RayCaptionError("The GPU has no room for even one image. Use fewer `workers`.") from None
                self._most_images = size // 2
                log.warning("The GPU ran out of memory, so the batch size is now %d", self._most_images)

    def _in_batches(self, pixels: NDArray[np.uint8], uris: Sequence[str], size: int) -> dict[str, pa.Array]:
        cuts = [slice(start, start + size) for start in range(0, len(pixels), size)]
        batches, stream = [pixels[cut] for cut in cuts], self._backbone_stream
        all_grids = one_ahead(self.encode, batches, stream) if stream is not None else map(self.encode, batches)
        parts = [self.compute(grids, pixels[cut], uris[cut]) for grids, cut in zip(all_grids, cuts, strict=True)]
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}


class FeaturePredictor(_TorchPredictor):
    """Grids, and topics too when there is a model."""

    def __init__(
        self,
        device_config: DeviceConfig,
        backbone: BackboneFiles,
        model: StoredModel | None,
        calibration: bytes | None = None,
    ) -> None:
        super().__init__(device_config)
        self._encoders[backbone.spec.id] = grid_encoder(backbone, device_config, calibration)
        self._model = CaptioningModel.from_stored(model).to(device_config.device) if model else None

    def compute(self, by_backbone: Grids, pixels: NDArray[np.uint8], uris: Sequence[str]) -> dict[str, pa.Array]:
        (grids,) = by_backbone.values()
        columns = {
            "grid": pa.array(map(np.ndarray.tobytes, grids.cpu().numpy()), pa.binary()),
            "shape": pa.repeat(pa.scalar(grids.shape[1:], pa.list_(pa.int32())), len(grids)),
        }
        if self._model and self._model.extractor:
            scores, topics = best_topics(self._model.extractor(grids.float()), _STORED_TOPICS)
            columns["topics"] = word_lists(self._model.topic_words, topics)
            columns["topic_scores"] = list_column(pa.array(scores.flatten().cpu().numpy()), scores.shape[1])
        return columns | _overflows([grids])


class Trace(NamedTuple):
    """One caption, with the attention and the gate behind each of its words."""

    caption: str
    words: list[str]
    topics: list[str]
    weights: dict[str, NDArray[np.float32]]
    """By kind, a row for each word."""


class _Member(NamedTuple):
    model: CaptioningModel
    topics_from: str
    """The id of the backbone that its extractor reads."""
    grids_from: str
    """That of the one that its decoder reads, which is another after fine-tuning."""
    confidence: Confidence | None


class _Decoded(NamedTuple):
    found: Hypotheses
    grids: list[Tensor]
    """This and the rest have an entry for each member."""
    evidence: list[Tensor | None]
    """The topic extractor's, from which both the topics and the confidence come."""
    topics: list[Tensor]
    encoded: tuple[Any, ...]


class CaptionPredictor(_TorchPredictor):
    """One model or an ensemble. Each distinct backbone sees a batch once."""

    def __init__(
        self,
        device_config: DeviceConfig,
        backbones: Sequence[BackboneFiles],
        models: Sequence[StoredModel],
        decoding: DecodingSettings,
        given: "GivenTopics | None" = None,
        embeddings: bool = False,
    ) -> None:
        super().__init__(device_config)
        self._decoding, self._given, self._embeddings = decoding, given, embeddings
        # Beside an int8 backbone, a float32 decoder would be a large part of the time.
        self._dtype = float_type("auto" if device_config.precision == "int8" else device_config.precision, self._device)
        self._members: list[_Member] = []
        for frozen, stored in zip(backbones, models, strict=True):
            own = stored.tuned_backbone() or frozen
            model = CaptioningModel.from_stored(stored).to(self._device, self._dtype)
            confidence = Confidence.from_bytes(stored.confidence).to(self._device) if stored.confidence else None
            self._members.append(_Member(model, frozen.spec.id, own.spec.id, confidence))
            for source in [own] if given else [frozen, own]:
                if source.spec.id not in self._encoders:
                    self._encoders[source.spec.id] = grid_encoder(source, device_config, stored.calibration)
        self._ensemble = Ensemble([member.model.decoder for member in self._members])
        self._spell_names = NameSpeller(models[0].description.names)

    def compute(self, by_backbone: Grids, pixels: NDArray[np.uint8], uris: Sequence[str]) -> dict[str, pa.Array]:
        decoded = self._decode(by_backbone, pixels, uris)
        found, topics = decoded.found, decoded.topics
        tokens = self._members[0].model.vocabulary.tokens
        texts = [list(map(self._text, beams)) for beams in found.tokens.tolist()]
        seen = [[tokens[i] for i in dict.fromkeys(ids) if i != UNKNOWN] for ids in torch.cat(topics, dim=1).tolist()]
        return {
            "caption": pa.array([best for best, *_ in texts], pa.string()),
            "score": pa.array(found.mean_log_probability()[:, 0].cpu().numpy()),
            "topics": pa.array(seen, pa.list_(pa.string())),
            "alternatives": pa.array([list(filter(None, others)) for _, *others in texts], pa.list_(pa.string())),
            "confidence": self._confidence(decoded),
            **({"embedding": _unit_means(decoded.grids[0])} if self._embeddings else {}),
            **_overflows(decoded.grids),
        }

    def _confidence(self, decoded: _Decoded) -> pa.Array:
        """An ensemble's is the mean over those of its members that have an estimate."""
        estimates = []
        for member, grids, evidence in zip(self._members, decoded.grids, decoded.evidence, strict=True):
            if member.confidence:
                is_frozen = member.grids_from == member.topics_from
                seen = member.model.words_seen(evidence if is_frozen else None, len(grids))
                estimates.append(member.confidence(grids, decoded.found, seen))
        if not estimates:
            return pa.nulls(len(decoded.found.tokens), pa.float32())
        return pa.array(torch.stack(estimates).mean(dim=0).cpu().numpy())

    @torch.inference_mode()
    def trace(self, pixels: NDArray[np.uint8], uri: str) -> Trace:
        """Of one image. In an ensemble, the weights are the first model's."""
        found, _, _, topics, encoded = self._decode(self.encode(pixels), pixels, [uri])
        best, tokens = found.tokens[:, 0], self._members[0].model.vocabulary.tokens
        weights = {kind: values[0].numpy() for kind, values in replay(self._ensemble, encoded, best).items()}
        words = [tokens[word] for word in best[0].tolist() if word > UNKNOWN]
        return Trace(self._text(best[0].tolist()), words, [tokens[topic] for topic in topics[0][0].tolist()], weights)

    def _decode(self, by_backbone: Grids, pixels: NDArray[np.uint8], uris: Sequence[str]) -> _Decoded:
        by_backbone = {key: grids.to(self._dtype) for key, grids in by_backbone.items()}
        grids = [by_backbone[member.grids_from] for member in self._members]
        evidence = [member.model.topic_evidence(by_backbone.get(member.topics_from)) for member in self._members]
        topics = [
            self._topics(member.model, own, len(pixels), uris)
            for member, own in zip(self._members, evidence, strict=True)
        ]
        encoded = tuple(
            member.model.decoder.encode(*inputs) for member, *inputs in zip(self._members, grids, topics, strict=True)
        )
        rules = self._members[0].model.rules
        if self._decoding.sample:
            seeds = [zlib.crc32(image.tobytes()) for image in pixels]
            found = sample(self._ensemble, encoded, rules, self._decoding, seeds)
        else:
            found = beam_search(self._ensemble, encoded, rules, self._decoding)
        return _Decoded(found, grids, evidence, topics, encoded)

    def _text(self, tokens: Sequence[int]) -> str:
        text = self._spell_names(self._members[0].model.vocabulary.text(tokens))
        return sentence_case(text) if self._decoding.sentence_case else text

    def _topics(self, model: CaptioningModel, evidence: Tensor | None, images: int, uris: Sequence[str]) -> Tensor:
        if not model.description.settings.sees_topics:
            return torch.full((images, 1), UNKNOWN, device=self._device)
        if self._given is None:
            return model.best_topic_ids(evidence)
        vocabulary, count = model.vocabulary, model.description.settings.topics
        return torch.tensor([topic_ids(vocabulary, self._given.of(uri), count) for uri in uris], device=self._device)
