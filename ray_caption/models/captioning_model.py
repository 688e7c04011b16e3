"""A decoder with its topic extractor and its words: all of a model but the backbone."""

import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.data.vocabulary import Vocabulary
from ray_caption.errors import InputError
from ray_caption.models.beam_search import Found, beam_search, cannot_end_on
from ray_caption.models.folder import ModelDescription, StoredModel
from ray_caption.models.simnet import SimNet
from ray_caption.models.topic_extractor import TopicExtractor, best_topics
from ray_caption.settings import DecodingSettings


class CaptioningModel(nn.Module):
    topic_ids: Tensor
    no_ending: Tensor

    def __init__(self, description: ModelDescription) -> None:
        super().__init__()
        self.description = description
        self.vocabulary = Vocabulary(description.vocabulary)
        self.topic_words = description.topic_words
        self.decoder = SimNet(description.settings, description.channels, len(self.vocabulary))
        self.extractor = TopicExtractor(description.channels, len(self.topic_words))
        self.register_buffer("topic_ids", torch.tensor(self.vocabulary.ids(self.topic_words)), persistent=False)
        self.register_buffer("no_ending", cannot_end_on(self.vocabulary), persistent=False)

    @classmethod
    def from_stored(cls, stored: StoredModel) -> "CaptioningModel":
        model = cls(stored.description)
        try:
            model.load_state_dict(safetensors.torch.load(stored.weights), strict=True)
        except RuntimeError as error:
            raise InputError(f"The model's weights do not fit its model.json: {error}") from None
        return model.eval()

    def to_stored(self, scores: dict[str, float]) -> StoredModel:
        weights = safetensors.torch.save({name: value.half().cpu() for name, value in self.state_dict().items()})
        return StoredModel(self.description.model_copy(update={"scores": scores}), weights)

    def caption(self, grids: Tensor, decoding: DecodingSettings) -> tuple[Found, Tensor]:
        """Captions for grids, and the indices in `topic_words` of the topics behind them."""
        _, topics = best_topics(self.extractor(grids), self.description.settings.topics)
        return self.search(grids, self.topic_ids[topics], decoding), topics

    def search(self, grids: Tensor, topic_ids: Tensor, decoding: DecodingSettings) -> Found:
        encoded = self.decoder.encode(grids, topic_ids)
        return beam_search(
            self.decoder, encoded, self.no_ending, decoding.beam_size, decoding.max_words, 1 + decoding.alternatives
        )
