"""The model that a run starts from."""

from typing import NamedTuple

from ray_caption.artifacts.model_folder import ModelDescription, load_model, retired_models
from ray_caption.config.decoders import DecoderSettings
from ray_caption.config.parsing import differences
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.errors import InputError


class Start(NamedTuple):
    name: str
    id: str
    description: ModelDescription
    decoder: bytes | None
    """None for a retired model. A run that began from one has the weights in its checkpoint."""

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
        raise InputError(f"{name} reads a fine-tuned backbone, not stored grids. Start from its run NAME.frozen.")
    return Start(name, model.id, model.description, model.part("decoder."))


def retired_starts(name: str | None) -> list[Start]:
    """What this name meant in earlier releases."""
    return [Start(name, key, described, None) for key, described in retired_models(name).items()] if name else []
