"""The model folder: its files, as bytes. Free of torch; `captioning_model` builds the networks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy
from pydantic import BaseModel

from ray_caption.artifacts import migrations
from ray_caption.artifacts.backbone_files import BackboneFiles, BackboneSpec, fetch_pinned_backbone
from ray_caption.artifacts.name_list import NameList, bundled_names
from ray_caption.artifacts.stored_settings import StoredDecoder
from ray_caption.config.settings import TopicSource
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.documents import Document, fingerprint

STARTER_MODEL = "siglip-fast"
DESCRIPTION_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
CALIBRATION_FILE, CONFIDENCE_FILE, CARD_FILE = "calibration.safetensors", "confidence.safetensors", "README.md"
NAMES_FILE = "names.safetensors"
MODEL_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, NAMES_FILE, CALIBRATION_FILE, CONFIDENCE_FILE, CARD_FILE)
TUNED = "backbone."
"""What the names of a fine-tuned backbone's weights start with."""
_BUNDLED = Path(__file__).parents[1] / "bundled"


class ExtractorSpec(BaseModel):
    """Which kind of topic extractor a model has."""

    source: TopicSource = "fcn"
    examples: int = 0
    """The training images that `knn` keeps."""
    neighbours: int = 0

    @property
    def given(self) -> bool:
        """There is no extractor: each image's topics must be handed in."""
        return self.source in ("truth", "file")

    @property
    def upper_bound(self) -> bool:
        return self.source == "truth"


class Copying(BaseModel):
    """How a model copies names into its captions. Their list is a file of its own."""

    common: list[str]
    """The names that it has learned as ordinary words, and does not copy."""


class Ancestor(BaseModel):
    """A model that gave another its first weights or its topic extractor, and with them the terms of its data."""

    name: str
    id: str
    datasets: list[str]
    """All that it learned from, through its own ancestors too. Empty if it did not record them."""


class ModelDescription(Document):
    """The content of `model.json`: all that is needed to build the networks, and where they came from."""

    MIGRATIONS = migrations.MODEL

    settings: StoredDecoder
    backbone: BackboneSpec
    channels: int
    """The width of the backbone's grid cells."""
    extractor: ExtractorSpec = ExtractorSpec()
    training: dict[str, Any]
    scores: dict[str, float]
    topic_words: list[str]
    vocabulary: list[str]
    nouns: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    """The vocabulary's English object nouns, for `no_echoes`."""
    names: list[str] = []  # noqa: RUF012
    """The words and phrases that its captions spell with capitals."""
    datasets: dict[str, int] = {}  # noqa: RUF012
    """The number of training images from each dataset."""
    teachers: list[str] = []  # noqa: RUF012
    """The models that wrote some or all of its training captions."""
    started_from: Ancestor | None = None
    topics_from: Ancestor | None = None
    copying: Copying | None = None

    @property
    def cider(self) -> float | None:
        """On the validation split, if there was one."""
        return self.scores.get("val_CIDEr")

    @property
    def is_its_start(self) -> bool:
        """It still has the weights of the model that its run started from."""
        return self.training.get("best_epoch") == 0

    def as_ancestor(self, name: str, model_id: str) -> Ancestor:
        inherited = [dataset for each in (self.started_from, self.topics_from) if each for dataset in each.datasets]
        return Ancestor(name=name, id=model_id, datasets=sorted({*self.own_data(), *inherited}))

    def own_data(self) -> list[str]:
        return [*self.datasets, *(f"captions model-labelled by {teacher}" for teacher in self.teachers)]


@dataclass(frozen=True)
class StoredModel:
    """A model folder in memory."""

    description: ModelDescription
    weights: bytes
    calibration: bytes | None = None
    """The ranges that let the backbone run in int8."""
    confidence: bytes | None = None
    """The weights of its confidence estimate."""
    name_list: NameList | None = None
    """The names that it copies from."""

    @cached_property
    def id(self) -> str:
        """A hash of what the model has learned, whatever its folder, scores or description's layout."""
        described = self.description
        weights = hashlib.sha256(self.weights).hexdigest()
        # A part that a model may lack counts only when it has it.
        optional = filter(None, [described.names, self.name_list and self.name_list.id])
        return fingerprint(weights, described.backbone.sha256, described.topic_words, described.vocabulary, *optional)

    def part(self, prefix: str) -> bytes | None:
        """The weights whose names have this prefix, without it."""
        weights = safetensors.numpy.load(self.weights)
        part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        return safetensors.numpy.save(part) if part else None

    def tuned_backbone(self) -> BackboneFiles | None:
        """What a fine-tuned decoder reads. Its topic extractor still reads the frozen backbone."""
        weights = self.part(TUNED)
        if weights is None:
            return None
        spec = self.description.backbone.model_copy(update={"sha256": hashlib.sha256(weights).hexdigest()})
        return BackboneFiles(spec, weights)

    def save(self, folder: str) -> None:
        extras = {CALIBRATION_FILE: self.calibration, CONFIDENCE_FILE: self.confidence}
        extras[NAMES_FILE] = self.name_list.to_bytes() if self.name_list else None
        for name, data in extras.items():
            if not data:
                files.delete(files.join(folder, name))  # It was fitted to other weights.
        files.write_bytes(files.join(folder, WEIGHTS_FILE), self.weights)
        for name, data in extras.items():
            if data:
                files.write_bytes(files.join(folder, name), data)
        self.description.save(files.join(folder, DESCRIPTION_FILE))


def bundled_models() -> list[str]:
    return sorted(path.parent.name for path in _BUNDLED.glob(f"*/{DESCRIPTION_FILE}"))


def load_model(name: str) -> StoredModel:
    """A bundled model by name, or a model folder. `./resnet50` names a folder of that name."""
    folder = str(_BUNDLED / name) if name in bundled_models() else files.resolve(name)
    description = ModelDescription.find(files.join(folder, DESCRIPTION_FILE))
    if description is None:
        raise InputError(
            f"{name} is neither a model folder, such as WORKDIR/runs/default/model, "
            f"nor a bundled model ({', '.join(bundled_models())})."
        )
    optional = [files.join(folder, file) for file in (CALIBRATION_FILE, CONFIDENCE_FILE)]
    calibration, confidence = (_read_whole(path) if files.stat(path) else None for path in optional)
    name_list = None
    if description.copying:  # The bundled models share one list.
        name_list = bundled_names(description.backbone) if name in bundled_models() else _read_names(folder)
    return StoredModel(description, _read_whole(files.join(folder, WEIGHTS_FILE)), calibration, confidence, name_list)


def _read_names(folder: str) -> NameList:
    path = files.join(folder, NAMES_FILE)
    if files.stat(path) is None:
        raise InputError(f"{path} is missing, and this model copies its names from there. Copy the model again.")
    return NameList.from_bytes(files.read_bytes(path), path)


def describe_model(folder: str) -> ModelDescription:
    """A model folder's description, without its weights."""
    return ModelDescription.load(files.join(folder, DESCRIPTION_FILE))


def load_model_with_extractor(name: str) -> StoredModel:
    """A model whose topic extractor is wanted."""
    model = load_model(name)
    if model.description.extractor.given:
        raise InputError(f"The model {name} was given its topics, so it has no extractor to lend.")
    return model


def frozen_backbones(models: Sequence[StoredModel]) -> list[BackboneFiles]:
    """Models that share a backbone get the same object, which is then sent to the actors once."""
    specs = {model.description.backbone.id: model.description.backbone for model in models}
    fetched = {key: fetch_pinned_backbone(spec) for key, spec in specs.items()}
    return [fetched[model.description.backbone.id] for model in models]


def _read_whole(path: str) -> bytes:
    data = files.read_bytes(path)
    try:
        safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Copy the model again.") from None
    return data
