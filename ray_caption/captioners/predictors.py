"""The models that batch actors run: pixels in, Arrow columns out."""

import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.artifacts.name_list import NameList
from ray_caption.artifacts.recipe import EmbeddingKind
from ray_caption.batch.devices import GPU_BATCH, DeviceConfig
from ray_caption.captioners.cuda import Replayed, one_ahead
from ray_caption.captioners.encoding.grid_encoder import GridEncoder, grid_encoder
from ray_caption.config.settings import DecodingSettings, TopicSettings
from ray_caption.errors import RayCaptionError
from ray_caption.models.backbone import Features
from ray_caption.models.captioning_model import CaptioningModel, Decoded, decode, topic_ids
from ray_caption.models.confidence import Confidence
from ray_caption.models.copying import Subjects
from ray_caption.models.decoders.interface import replay
from ray_caption.models.devices import float_type
from ray_caption.models.namer import NO_NAME, Namer, Naming
from ray_caption.models.topic_extractor import best_topics
from ray_caption.progress import log
from ray_caption.storage.tables import ErrorKind, list_column
from ray_caption.text.vocabulary import PAD, SPECIAL_TOKENS, UNKNOWN

if TYPE_CHECKING:
    from ray_caption.datasets.topic_files import GivenTopics

_STORED_TOPICS = TopicSettings().keep
_MAX_REPLAYED_WORDS = 40


def word_lists(words: Sequence[str], indices: Tensor) -> pa.Array:
    return list_column(pa.array(words, pa.string()).take(indices.flatten().cpu().numpy()), indices.shape[1])


def _finite(grids: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.isfinite().flatten(1).all(dim=1) for each in grids]).all(dim=0)


def _overflows(finite: Tensor) -> dict[str, pa.Array]:
    """The error columns, for images with a grid that is not finite."""
    error = "The backbone overflowed on it. Run again with --precision float32 and --retry-failed."
    return {
        name: pa.array([None if is_fine else text for is_fine in finite.tolist()], pa.string())
        for name, text in {"error": error, "error_kind": ErrorKind.NOT_FINITE.value}.items()
    }


def _float_lists(values: Tensor) -> pa.Array:
    return list_column(pa.array(values.flatten().cpu().numpy()), values.shape[1])


def _row_bytes(values: Tensor) -> pa.Array:
    return pa.array(map(np.ndarray.tobytes, values.cpu().numpy()), pa.binary())


ByBackbone = dict[str, Features]
"""A batch's features, by the id of the backbone."""


class _TorchPredictor(ABC):
    def __init__(self, device_config: DeviceConfig) -> None:
        torch.set_num_threads(device_config.threads)
        self._device = torch.device(device_config.device)
        on_gpu = self._device.type == "cuda"
        self._most_images = device_config.batch_size or (GPU_BATCH if on_gpu else sys.maxsize)
        self._backbone_stream = torch.cuda.Stream(self._device) if on_gpu else None
        self._encoders: dict[str, GridEncoder] = {}

    def encode(self, pixels: NDArray[np.uint8]) -> ByBackbone:
        return {key: encode(pixels) for key, encode in self._encoders.items()}

    @abstractmethod
    def compute(
        self, by_backbone: ByBackbone, pixels: NDArray[np.uint8], uris: Sequence[str]
    ) -> dict[str, pa.Array]: ...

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

    def compute(self, by_backbone: ByBackbone, pixels: NDArray[np.uint8], uris: Sequence[str]) -> dict[str, pa.Array]:
        (features,) = by_backbone.values()
        grids = features.grids()
        columns = {
            "grid": _row_bytes(features.cells),
            "shape": pa.repeat(pa.scalar(features.cells.shape[1:], pa.list_(pa.int32())), len(grids)),
            "pooled": _row_bytes(features.pooled),
        }
        if self._model and self._model.extractor:
            scores, topics = best_topics(self._model.extractor(grids.float()), _STORED_TOPICS)
            columns["topics"] = word_lists(self._model.topic_words, topics)
            columns["topic_scores"] = _float_lists(scores)
        return columns | _overflows(_finite([grids]))


class Trace(NamedTuple):
    """One caption, with the attention and the gate behind each of its words."""

    caption: str
    words: list[str]
    topics: list[str]
    weights: dict[str, NDArray[np.float32]]
    """By kind, a row for each word."""
    confidence: float | None = None
    keywords: Mapping[str, float] = {}


def _word_by_word(model: CaptioningModel, tokens: list[int], name: int) -> list[str]:
    """A text for each step of the decoder. A name that it copied took one step, however many words it has."""
    written = [token for token in tokens if token > UNKNOWN]
    spelled = model.spell(written, name)
    return spelled if len(spelled) == len(written) else [model.spell([token], name)[-1] for token in written]


class _Member(NamedTuple):
    model: CaptioningModel
    topics_from: str
    """The id of the backbone that its extractor reads."""
    grids_from: str
    """That of the one that its decoder reads, which is another after fine-tuning."""
    confidence: Confidence | None


class _Inputs(NamedTuple):
    by_backbone: ByBackbone
    given_topics: list[Tensor] | None
    """Word ids for each member, in place of its extractor's."""


class _Results(NamedTuple):
    """All that the device computes from a batch's features."""

    decoded: Decoded
    topic_words: list[Tensor]
    """Each member's."""
    naming: Naming | None
    confidence: Tensor | None
    embedding: Tensor | None
    finite: Tensor


class CaptionPredictor(_TorchPredictor):
    """One model or an ensemble. Each distinct backbone sees a batch once."""

    def __init__(
        self,
        device_config: DeviceConfig,
        backbones: Sequence[BackboneFiles],
        models: Sequence[StoredModel],
        decoding: DecodingSettings,
        given: "GivenTopics | None" = None,
        embedding: EmbeddingKind | None = None,
        name_list: NameList | None = None,
    ) -> None:
        """`name_list` gives keywords, and takes the place of the list of a model that copies names."""
        super().__init__(device_config)
        self._decoding, self._given, self._embedding_kind = decoding, given, embedding
        # Beside an int8 backbone, a float32 decoder would be a large part of the time.
        self._dtype = float_type("auto" if device_config.precision == "int8" else device_config.precision, self._device)
        self._members: list[_Member] = []
        name_list = name_list or models[0].name_list
        for frozen, stored in zip(backbones, models, strict=True):
            own = stored.tuned_backbone() or frozen
            model = CaptioningModel.from_stored(stored, name_list).to(self._device).cast_weights(self._dtype)
            confidence = Confidence.from_bytes(stored.confidence).to(self._device) if stored.confidence else None
            self._members.append(_Member(model, frozen.spec.id, own.spec.id, confidence))
            for source in [own] if given and not name_list and embedding != "joint" else [frozen, own]:
                if source.spec.id not in self._encoders:
                    self._encoders[source.spec.id] = grid_encoder(source, device_config, stored.calibration)
        self._models = [member.model for member in self._members]
        copier = self._models[0].copier
        self._namer = copier.namer if copier else Namer(name_list).to(self._device) if name_list else None
        # A graph takes every step up to `max_words`, and sampling looks at its words after each.
        replays = self._device.type == "cuda" and not decoding.sample and decoding.max_words <= _MAX_REPLAYED_WORDS
        self._replayed = Replayed(self._results, self._device) if replays else None

    def compute(self, by_backbone: ByBackbone, pixels: NDArray[np.uint8], uris: Sequence[str]) -> dict[str, pa.Array]:
        inputs = _Inputs(by_backbone, self._given_topics(uris))
        results = self._replayed(inputs) if self._replayed else self._results(inputs, pixels)
        texts = self._models[0].texts(results.decoded, self._decoding)
        seen = [list(dict.fromkeys(topics)) for topics in self._topics(results.decoded, results.topic_words)]
        confidence = [None] * len(texts) if results.confidence is None else results.confidence.cpu().numpy()
        return {
            "caption": pa.array([best for best, *_ in texts], pa.string()),
            "score": pa.array(results.decoded.found.mean_log_probability()[:, 0].cpu().numpy()),
            "topics": pa.array(
                [[topic for topic in topics if topic != SPECIAL_TOKENS[UNKNOWN]] for topics in seen],
                pa.list_(pa.string()),
            ),
            "alternatives": pa.array([list(filter(None, others)) for _, *others in texts], pa.list_(pa.string())),
            "confidence": pa.array(confidence, pa.float32()),
            **self._keywords(results.naming),
            **({} if results.embedding is None else {"embedding": _float_lists(results.embedding)}),
            **_overflows(results.finite),
        }

    @torch.inference_mode()
    def traces(self, pixels: NDArray[np.uint8], uris: Sequence[str]) -> list[Trace]:
        """One for each image. In an ensemble, the weights are the first model's."""
        results, model = self._results(_Inputs(self.encode(pixels), self._given_topics(uris)), pixels), self._models[0]
        decoded, best = results.decoded, results.decoded.found.tokens[:, 0]
        weights, steps = replay(model.decoder, decoded.encoded[0], best), (best != PAD).sum(dim=1).tolist()
        texts, topics = model.texts(decoded, self._decoding), self._topics(decoded, results.topic_words[:1])
        keywords = [column.to_pylist() for column in self._keywords(results.naming).values()]
        return [
            Trace(
                caption=texts[image][0],
                words=_word_by_word(model, best[image].tolist(), name),
                topics=topics[image],
                weights={kind: values[image, : steps[image]].numpy() for kind, values in weights.items()},
                confidence=None if results.confidence is None else float(results.confidence[image]),
                keywords=dict(zip(*(column[image] for column in keywords), strict=True)),
            )
            for image, name in enumerate(decoded.names())
        ]

    def _topics(self, decoded: Decoded, topic_words: list[Tensor]) -> list[list[str]]:
        """What the decoders were told of each image. A name comes first."""
        tokens, copier = self._models[0].vocabulary.tokens, self._models[0].copier
        topics = [[tokens[word] for word in words] for words in torch.cat(topic_words, dim=1).tolist()]
        if copier:
            for own, name in zip(topics, decoded.names(), strict=True):
                own.insert(0, tokens[UNKNOWN] if name == NO_NAME else copier.namer.names[name].name)
        return topics

    def _keywords(self, naming: Naming | None) -> dict[str, pa.Array]:
        if naming is None or self._namer is None:
            return {}
        keywords, scores = naming.keywords.cpu().numpy(), naming.keyword_scores.cpu().numpy()
        is_keyword, names = keywords != NO_NAME, self._namer.names
        offsets = np.concatenate([[0], is_keyword.sum(axis=1).cumsum()])
        words = pa.array([names[name].name for name in keywords[is_keyword]], pa.string())
        return {
            "keywords": pa.ListArray.from_arrays(offsets, words),
            "keyword_scores": pa.ListArray.from_arrays(offsets, scores[is_keyword]),
        }

    def _given_topics(self, uris: Sequence[str]) -> list[Tensor] | None:
        if self._given is None:
            return None
        ranked = list(map(self._given.of, uris))
        ids = ([topic_ids(m.vocabulary, own, m.description.settings.topics) for own in ranked] for m in self._models)
        return [torch.tensor(own, device=self._device) for own in ids]

    def _results(self, inputs: _Inputs, pixels: Iterable[NDArray[np.uint8]] = ()) -> _Results:
        """Unless it samples, nothing here waits for the device. So a GPU can record it as a graph."""
        by_backbone = {key: features.grids().to(self._dtype) for key, features in inputs.by_backbone.items()}
        grids = [by_backbone[member.grids_from] for member in self._members]
        evidence = [member.model.topic_evidence(by_backbone.get(member.topics_from)) for member in self._members]
        topic_words = []
        for place, model in enumerate(self._models):
            if not model.description.settings.sees_topics:
                words = torch.full((len(grids[0]), 1), UNKNOWN, device=self._device)
            else:
                words = inputs.given_topics[place] if inputs.given_topics else model.best_topic_ids(evidence[place])
            topic_words.append(words)
        seeds = [zlib.crc32(image.tobytes()) for image in pixels] if self._decoding.sample else []
        naming = self._namer(inputs.by_backbone[self._members[0].topics_from].pooled) if self._namer else None
        decoded = decode(self._models, grids, topic_words, naming and Subjects.of(naming), self._decoding, seeds)
        embedding = self._embedding(inputs.by_backbone)
        return _Results(
            decoded, topic_words, naming, self._confidence(decoded, grids, evidence), embedding, _finite(grids)
        )

    def _embedding(self, by_backbone: ByBackbone) -> Tensor | None:
        """The joint kind is the frozen backbone's, as a fine-tuned one has left the text encoder's space."""
        first, kind = self._members[0], self._embedding_kind
        return by_backbone[first.topics_from if kind == "joint" else first.grids_from].embedding(kind) if kind else None

    def _confidence(self, decoded: Decoded, grids: list[Tensor], evidence: list[Tensor | None]) -> Tensor | None:
        """An ensemble's is the mean over those of its members that have an estimate."""
        estimates = []
        for member, own_grids, own_evidence in zip(self._members, grids, evidence, strict=True):
            if member.confidence:
                is_frozen = member.grids_from == member.topics_from
                seen = member.model.words_seen(own_evidence if is_frozen else None, len(own_grids))
                estimates.append(member.confidence(own_grids, decoded.found, seen, member.model.agreement(decoded)))
        if not estimates:
            return None
        confidence, subjects = torch.stack(estimates).mean(dim=0), decoded.subjects
        # The caption of a non-photo is its name, and so is as sure as that.
        return confidence if subjects is None else subjects.probabilities.where(subjects.is_non_photo, confidence)
