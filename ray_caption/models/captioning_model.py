"""A decoder with its topic extractor and its words: all of a model but the backbone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.artifacts.model_folder import TUNED, ModelDescription, StoredModel
from ray_caption.config.settings import DecodingSettings
from ray_caption.errors import InputError
from ray_caption.models.decoders.attfcn import SemanticAttention
from ray_caption.models.decoders.interface import Decoder, Topics
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.models.search.beam_search import Hypotheses, beam_search
from ray_caption.models.search.ensemble import Ensemble
from ray_caption.models.search.sampling import sample
from ray_caption.models.search.word_rules import WordRules
from ray_caption.models.topic_extractor import best_topics, build_extractor
from ray_caption.text.names import NameSpeller
from ray_caption.text.tokens import sentence_case
from ray_caption.text.vocabulary import UNKNOWN, Vocabulary

DECODERS: dict[str, Callable[..., Decoder[Any]]] = {"simnet": SimNet, "attfcn": SemanticAttention}


def topic_ids(vocabulary: Vocabulary, ranked: Sequence[str], count: int) -> list[int]:
    """Exactly `count` ids, of the first words that the vocabulary has. Too few are repeated."""
    known = [index for index in vocabulary.ids(ranked) if index != UNKNOWN]
    return list(itertools.islice(itertools.cycle(known or [UNKNOWN]), count))


class CaptioningModel(nn.Module):
    """Goes from grids to captions. It is what a model folder stores."""

    topic_ids: Tensor

    def __init__(self, description: ModelDescription) -> None:
        super().__init__()
        self.description, settings = description, description.settings
        self.vocabulary = Vocabulary(description.vocabulary)
        self.topic_words = description.topic_words
        self.decoder = DECODERS[settings.decoder](settings, description.channels, len(self.vocabulary))
        self.extractor = build_extractor(description.extractor, description.channels, len(self.topic_words))
        self.register_buffer("topic_ids", torch.tensor(self.vocabulary.ids(self.topic_words)), persistent=False)
        self.rules = WordRules(self.vocabulary, description.nouns)
        self._spell_names = NameSpeller(description.names)

    @classmethod
    def from_stored(cls, stored: StoredModel) -> "CaptioningModel":
        model, weights = cls(stored.description), safetensors.torch.load(stored.weights)
        try:
            model.load_state_dict({name: value for name, value in weights.items() if not name.startswith(TUNED)})
        except RuntimeError as error:
            raise InputError(f"The model's weights do not fit its model.json: {error}") from None
        return model.eval()

    def to_stored(self, scores: dict[str, float], tuned: nn.Module | None = None) -> StoredModel:
        weights = {name: value.half() for name, value in self.state_dict().items()}
        # Fine-tuning moves a weight by less than float16 can tell.
        weights |= tuned.state_dict(prefix=TUNED) if tuned else {}
        data = safetensors.torch.save({name: value.cpu().contiguous() for name, value in weights.items()})
        return StoredModel(self.description.model_copy(update={"scores": scores}), data)

    def topic_evidence(self, frozen_grids: Tensor | None) -> Tensor | None:
        """The extractor's output, (B, topic words). None without an extractor, or the frozen backbone's grids."""
        return self.extractor(frozen_grids) if self.extractor and frozen_grids is not None else None

    def best_topic_ids(self, evidence: Tensor | None) -> Tensor:
        """The word ids of each image's best topics."""
        assert evidence is not None
        count = self.description.settings.topics
        _, best = best_topics(evidence, count)
        return self.topic_ids[best.repeat(1, -(-count // best.shape[1]))[:, :count]]

    def words_seen(self, evidence: Tensor | None, images: int) -> Tensor:
        """(B, vocabulary): the extractor's probability that each image shows each word. 0 where it cannot tell."""
        seen = torch.zeros(images, len(self.vocabulary), device=self.topic_ids.device)
        if evidence is not None:
            seen[:, self.topic_ids] = -torch.expm1(-evidence.float())
        return seen

    def caption(self, grids: Tensor, decoding: DecodingSettings, topics: Topics | None = None) -> "Decoded":
        """By default, with the topics that its own extractor sees."""
        topics = topics or Topics(self.best_topic_ids(self.topic_evidence(grids)))
        return decode([self], [grids], [topics], decoding)

    def texts(self, decoded: "Decoded", decoding: DecodingSettings) -> list[list[str]]:
        """Each image's captions, best first."""

        def text(tokens: list[int]) -> str:
            caption = self._spell_names(self.vocabulary.text(tokens))
            return sentence_case(caption) if decoding.sentence_case else caption

        return [list(map(text, captions)) for captions in decoded.found.tokens.tolist()]


class Decoded(NamedTuple):
    """The captions of a batch, as word ids, and what they were written from."""

    found: Hypotheses
    encoded: tuple[Any, ...]
    """Each decoder's own."""


def decode(
    models: Sequence[CaptioningModel],
    grids: Sequence[Tensor],
    topics: Sequence[Topics],
    decoding: DecodingSettings,
    seeds: Sequence[int] = (),
) -> Decoded:
    """The one way from grids to words, for `caption`, validation, `analyse` and `explain` alike.

    Several models decode together, each from its own grids and topics. Sampling needs a seed for each image.
    """
    inputs = zip(models, grids, topics, strict=True)
    encoded = tuple(model.decoder.encode(own_grids, own_topics) for model, own_grids, own_topics in inputs)
    decoder, rules = Ensemble([model.decoder for model in models]), models[0].rules
    if decoding.sample:
        return Decoded(sample(decoder, encoded, rules, decoding, seeds), encoded)
    return Decoded(beam_search(decoder, encoded, rules, decoding), encoded)
