"""A decoder with its topic extractor and its words: all of a model but the backbone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.artifacts.model_folder import TUNED, ModelDescription, StoredModel
from ray_caption.artifacts.name_list import NameList
from ray_caption.config.settings import DecodingSettings
from ray_caption.errors import InputError
from ray_caption.models.copying import Copier, Subjects, WithSlotOdds
from ray_caption.models.decoders.attfcn import SemanticAttention
from ray_caption.models.decoders.interface import Decoder, Searchable, Topics
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.models.namer import NO_NAME
from ray_caption.models.search.beam_search import Hypotheses, beam_search
from ray_caption.models.search.ensemble import Ensemble
from ray_caption.models.search.sampling import sample
from ray_caption.models.search.word_rules import WordRules
from ray_caption.models.topic_extractor import best_topics, build_extractor
from ray_caption.text.names import NameSpeller
from ray_caption.text.tokens import detokenize, sentence_case
from ray_caption.text.vocabulary import UNKNOWN, Vocabulary

DECODERS: dict[str, Callable[..., Decoder[Any]]] = {"simnet": SimNet, "attfcn": SemanticAttention}


def topic_ids(vocabulary: Vocabulary, ranked: Sequence[str], count: int) -> list[int]:
    """Exactly `count` ids, of the first words that the vocabulary has. Too few are repeated."""
    known = [index for index in vocabulary.ids(ranked) if index != UNKNOWN]
    return list(itertools.islice(itertools.cycle(known or [UNKNOWN]), count))


class CaptioningModel(nn.Module):
    """Goes from grids to captions. It is what a model folder stores."""

    topic_ids: Tensor

    def __init__(
        self, description: ModelDescription, name_list: NameList | None = None, with_own: NameList | None = None
    ) -> None:
        """A model that copies names needs their list. `with_own` is that list and the user's names."""
        super().__init__()
        self.description, settings = description, description.settings
        self.vocabulary = Vocabulary(description.vocabulary)
        self.topic_words = description.topic_words
        self.name_list, self.copier = name_list, None
        if description.copying and name_list:
            self.copier = Copier(name_list, self.vocabulary, description.copying.common, with_own)
        name_size = self.copier.width if self.copier else 0
        self.decoder = DECODERS[settings.decoder](settings, description.channels, len(self.vocabulary), name_size)
        self.extractor = build_extractor(description.extractor, description.channels, len(self.topic_words))
        self.register_buffer("topic_ids", torch.tensor(self.vocabulary.ids(self.topic_words)), persistent=False)
        self.rules = WordRules(self.vocabulary, description.nouns)
        self._spell_names = NameSpeller(description.names)

    @classmethod
    def from_stored(cls, stored: StoredModel, with_own: NameList | None = None) -> "CaptioningModel":
        model, weights = cls(stored.description, stored.name_list, with_own), safetensors.torch.load(stored.weights)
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
        return StoredModel(self.description.model_copy(update={"scores": scores}), data, name_list=self.name_list)

    def cast_weights(self, dtype: torch.dtype) -> "CaptioningModel":
        """Names stay in float32, as their cosines differ only in the third decimal."""
        for network in filter(None, (self.decoder, self.extractor)):
            network.to(dtype)
        return self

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

    def topics(self, words: Tensor, subjects: Subjects | None) -> Topics:
        """What its decoder is told, from the ids of the topic words and the namer's choice."""
        if self.copier is None or subjects is None:
            return Topics(words)
        return Topics(words, self.copier.topic_vectors(subjects).type_as(self.decoder.embed.weight))

    def caption(
        self, grids: Tensor, decoding: DecodingSettings, words: Tensor | None = None, subjects: Subjects | None = None
    ) -> "Decoded":
        """By default, with the topic words and the subjects that it sees in the grids."""
        words = self.best_topic_ids(self.topic_evidence(grids)) if words is None else words
        subjects = subjects or (self.copier.subjects(grids) if self.copier else None)
        return decode([self], [grids], [words], subjects, decoding)

    def agreement(self, decoded: "Decoded") -> Tensor | None:
        """How far each image's best caption agrees with its name."""
        if self.copier is None or decoded.subjects is None:
            return None
        return self.copier.agreement(decoded.found.tokens[:, 0], decoded.subjects)

    def spell(self, tokens: Sequence[int], name: int) -> list[str]:
        """One caption's words, with the image's name in its slots."""
        words = [self.vocabulary.tokens[token] for token in tokens if token > UNKNOWN]
        return self.copier.spell(words, name) if self.copier else words

    def texts(self, decoded: "Decoded", decoding: DecodingSettings) -> list[list[str]]:
        """Each image's captions, best first."""

        def text(tokens: list[int], name: int) -> str:
            caption = self._spell_names(detokenize(self.spell(tokens, name)))
            return sentence_case(caption) if decoding.sentence_case else caption

        by_image = zip(decoded.found.tokens.tolist(), decoded.names(), strict=True)
        return [[text(tokens, name) for tokens in captions] for captions, name in by_image]


class Decoded(NamedTuple):
    """The captions of a batch, as word ids, and what they were written from."""

    found: Hypotheses
    encoded: tuple[Any, ...]
    """Each decoder's own."""
    subjects: Subjects | None

    def names(self) -> list[int]:
        """Each image's place in the list of names."""
        return self.subjects.names.tolist() if self.subjects else [NO_NAME] * len(self.found.tokens)


def decode(
    models: Sequence[CaptioningModel],
    grids: Sequence[Tensor],
    topic_words: Sequence[Tensor],
    subjects: Subjects | None,
    decoding: DecodingSettings,
    seeds: Sequence[int] = (),
) -> Decoded:
    """The one way from grids to words, for `caption`, validation, `analyse` and `explain` alike.

    Several models decode together, each from its own grids and topic words. Sampling needs a seed for each image.
    """
    inputs = zip(models, grids, topic_words, strict=True)
    encoded = tuple(model.decoder.encode(own, model.topics(words, subjects)) for model, own, words in inputs)
    rules, copier = models[0].rules, models[0].copier

    def search(decoder: Searchable[Any], start: Any) -> Hypotheses:
        if decoding.sample:
            return sample(decoder, start, rules, decoding, seeds)
        return beam_search(decoder, start, rules, decoding)

    ensemble = Ensemble([model.decoder for model in models])
    if copier is None or subjects is None:
        return Decoded(search(ensemble, encoded), encoded, None)
    found = search(WithSlotOdds(ensemble, copier.slots), (encoded, copier.odds(subjects, decoding.name_bonus)))
    return Decoded(copier.call_non_photos_by_kind(found, subjects), encoded, subjects)
