"""The model that a run starts from."""

from typing import NamedTuple

from ray_caption.artifacts.model_folder import DESCRIPTION_FILE, Ancestor, ModelDescription, StoredModel, load_model
from ray_caption.artifacts.name_list import NameList
from ray_caption.artifacts.training_run import own_model_folder
from ray_caption.config.decoders import DecoderSettings
from ray_caption.config.parsing import differences
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.text.tokens import tokenize

_JUDGED_IMAGES, _LEAST_KNOWN_SHARE = 1000, 0.4


class Start(NamedTuple):
    """The model that `train.start_from` names."""

    ancestor: Ancestor
    description: ModelDescription
    decoder: bytes | None
    """None once the name means another model. The run then has the weights in its checkpoint."""
    name_list: NameList | None
    model: StoredModel
    """Once the name means another model, the run's own best stands in."""

    def architecture(self, asked: ModelSettings) -> DecoderSettings:
        """This model's own, with those changes that its weights allow."""
        own = self.description.settings
        changed = differences(own.model_dump(exclude=own.free_of_weights()), asked.given())
        if changed:
            raise InputError(f"The model in train.start_from has {changed}. Leave that setting out.")
        return own.model_copy(update=own.known(asked.given()))


def load_start(settings: TrainSettings) -> Start | None:
    name = settings.start_from
    if name is None:
        return None
    model = load_model(name)
    if settings.word_vectors:
        raise InputError(f"{name} brings its own embeddings. Leave out train.word_vectors.")
    if model.tuned_backbone():
        raise InputError(f"{name} reads a fine-tuned backbone, not stored grids. Start from its run's frozen phase.")
    ancestor = model.description.as_ancestor(name, model.id)
    return Start(ancestor, model.description, model.part("decoder."), model.name_list, model)


def recorded_start(run_folder: str, architecture: DecoderSettings) -> Start | None:
    """The start of a run that has begun, as far as the run's own model tells. That is all that it needs to resume."""
    own = ModelDescription.find(files.join(own_model_folder(run_folder), DESCRIPTION_FILE))
    if own is None or own.started_from is None:
        return None
    model = load_model(own_model_folder(run_folder))
    return Start(own.started_from, own.model_copy(update={"settings": architecture}), None, model.name_list, model)


def model_to_replay(start: Start, settings: TrainSettings, captions: list[list[str]]) -> StoredModel | None:
    """None if nothing can be replayed, or should be. `captions` are those of the training images."""
    known = set(start.model.description.vocabulary)
    is_known = [word in known for own in captions[:_JUDGED_IMAGES] for text in own for word in tokenize(text)]
    if sum(is_known) < _LEAST_KNOWN_SHARE * len(is_known):
        log.info("Most of these words are new to %s, so its own language is not kept.", settings.start_from)
        return None
    if start.model.confidence and not start.model.description.extractor.given:
        return start.model
    if settings.replay:
        lacking = "topic extractor" if start.model.confidence else "confidence estimate"
        log.warning(
            "%s has no %s, so it cannot be replayed, and will forget other subjects.", settings.start_from, lacking
        )
    return None
