"""The captioner that `train` makes: one model folder, or an ensemble of them. It imports torch only in an actor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from ray_caption.artifacts.backbone_files import BackboneFiles, Preprocessing
from ray_caption.artifacts.caption_output import EMBEDDING, KEYWORD_SCORES, KEYWORDS
from ray_caption.artifacts.model_folder import CALIBRATION_FILE, StoredModel, frozen_backbones
from ray_caption.artifacts.name_list import NameList, bundled_names
from ray_caption.artifacts.recipe import EmbeddingKind, OwnNames, ensemble_id
from ray_caption.batch.devices import ActorNeeds, DeviceConfig, choose_precision, network_needs
from ray_caption.captioners.own_names import load_own_names
from ray_caption.captioners.spec import CaptionerSpec
from ray_caption.config.settings import DecodingSettings
from ray_caption.datasets.topic_files import GivenTopics, read_topics
from ray_caption.errors import InputError
from ray_caption.progress import counted, log

if TYPE_CHECKING:
    from ray_caption.captioners.predictors import CaptionPredictor


@dataclass(frozen=True)
class TrainedCaptioner(CaptionerSpec):
    """The CaptionerSpec of simNet and semantic attention."""

    models: Sequence[StoredModel]
    backbones: Sequence[BackboneFiles]
    """The frozen backbone of each model."""
    decoding: DecodingSettings
    precision: str
    given_topics: GivenTopics | None = None
    embedding: EmbeddingKind | None = None
    name_list: NameList | None = None
    """For the keywords, and for the captions of a model that copies names."""

    @classmethod
    def load(
        cls,
        models: Sequence[StoredModel],
        decoding: DecodingSettings,
        precision: str,
        topics: str | None,
        embedding: EmbeddingKind | None = None,
        own_names: OwnNames | None = None,
    ) -> "TrainedCaptioner":
        """Fetch the backbones, read the table of `topics`, and encode the user's names."""
        backbones, name_list = frozen_backbones(models), names_of(models[0])
        if own_names:
            name_list = load_own_names(own_names.file, backbones[0].spec, own_names.only, name_list)
            if not models[0].name_list:
                log.warning("This model does not copy names into its captions, so yours will be only keywords.")
        return cls(
            models, backbones, decoding, precision, read_topics(topics) if topics else None, embedding, name_list
        )

    @property
    def id(self) -> str:
        return ensemble_id([model.id for model in self.models])

    @property
    def columns(self) -> list[pa.Field]:
        return ([KEYWORDS, KEYWORD_SCORES] if self.name_list else []) + ([EMBEDDING] if self.embedding else [])

    @property
    def inputs(self) -> Preprocessing:
        return self.backbones[0].spec.preprocessing

    @property
    def needs(self) -> ActorNeeds:
        return network_needs(backbone.spec.architecture for backbone in self.backbones)

    def precision_on(self, device: str) -> str:
        return choose_precision(self.precision, device, calibrated=all(model.calibration for model in self.models))

    def build(self, device: DeviceConfig) -> "CaptionPredictor":
        from ray_caption.captioners.predictors import CaptionPredictor

        return CaptionPredictor(
            device, self.backbones, self.models, self.decoding, self.given_topics, self.embedding, self.name_list
        )

    def check_input(self, columns: Sequence[str], uris: Iterable[str]) -> None:
        """With given topics, refuse an image that has none, and warn of words that the model lacks."""
        if self.given_topics is None:
            return
        given = {word for uri in uris for word in self.given_topics.of(uri)}
        unknown = given - set(self.models[0].description.vocabulary)
        if unknown:
            count = counted(len(unknown), "topic")
            log.warning("left out %s that the model does not know, such as %s", count, min(unknown))


def names_of(model: StoredModel) -> NameList | None:
    """A model that copies no names still gets keywords, if ours fit its backbone."""
    return model.name_list or bundled_names(model.description.backbone)


def check_models(models: Sequence[StoredModel], names: Sequence[str], topics: str | None) -> None:
    first = models[0].description
    for name, model in zip(names, models, strict=True):
        described = model.description
        if described.extractor.given and not topics:
            raise InputError(
                f"The model {name} was given its topics, so it has no extractor. Name a table of them in `topics`."
            )
        if (described.vocabulary, _list_id(model)) != (first.vocabulary, _list_id(models[0])):
            raise InputError(
                f"{names[0]} and {name} have different vocabularies, so they cannot decode together. "
                "Train an ensemble's models in one work folder."
            )
        if described.backbone.preprocessing.decode_options(1) != first.backbone.preprocessing.decode_options(1):
            raise InputError(f"{names[0]} and {name} resize photos differently, so they cannot decode together.")


def _list_id(model: StoredModel) -> str | None:
    return model.name_list.id if model.name_list else None


def check_decoding(decoding: DecodingSettings) -> None:
    if decoding.alternatives >= decoding.beam_size and not decoding.sample:
        raise InputError(
            f"{decoding.alternatives} alternatives need a beam size of {decoding.alternatives + 1} or more."
        )
    if decoding.min_words >= decoding.max_words > 1:
        raise InputError(f"min_words, {decoding.min_words}, must be below max_words, {decoding.max_words}.")


def check_calibrated(models: Sequence[StoredModel], precision: str) -> None:
    if precision == "int8" and not all(model.calibration for model in models):
        raise InputError(f"The model has no {CALIBRATION_FILE}, so it cannot run in int8. Leave out `precision`.")
