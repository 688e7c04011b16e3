"""Copying an image's name into its caption, as a pointer network does (Vinyals et al. 2015).

The namer says what the subject is, and the decoder gets that name's text vector as its first topic. A name that the
training captions often use, such as "dog", is a word like any other. Any other is written as a slot, and spelled later.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.artifacts.name_list import NameList
from ray_caption.models.decoders.interface import Searchable, State, Step
from ray_caption.models.namer import NO_NAME, Namer, Naming
from ray_caption.models.search.beam_search import Hypotheses
from ray_caption.models.search.word_rules import IMPOSSIBLE
from ray_caption.text.slots import SLOTS, fill_slots, is_common
from ray_caption.text.tokens import tokenize
from ray_caption.text.vocabulary import END, PAD, UNKNOWN, Vocabulary

_TEXT_SCALE = 10
"""Gives a text vector's numbers about a third of the spread of an embedding's. More, and names are learned by heart."""
_TRAIT_SCALE = 4
_OWN_BONUS = 3
"""A user who lists a name wants to see it, even where the training captions would have said "a dog"."""


class Subjects(NamedTuple):
    """The namer's choice for each image of a batch."""

    names: Any
    """Places in the list of names, or NO_NAME. These are tensors, or arrays in a training task."""
    probabilities: Any
    is_non_photo: Any

    @classmethod
    def of(cls, naming: Naming) -> "Subjects":
        return cls(naming.subject, naming.subject_probability, naming.is_non_photo)


class SlotOdds(NamedTuple):
    """How the search treats each image's slots."""

    bonus: Tensor
    """(B,), added to their log-probabilities."""
    twins: Tensor
    """(B, 2): the name's singular and plural, if the vocabulary has them as single words. Else PAD."""


class Copier(nn.Module):
    """A list of names, set against one model's vocabulary. It has no weights.

    Each table has a last row of zeros, which NO_NAME points to.
    """

    slots: Tensor
    vectors: Tensor
    traits: Tensor
    is_copied: Tensor
    is_own: Tensor
    is_telling: Tensor
    """False for a name such as "device", which is no better than the decoder's own guess."""
    twins: Tensor
    last_words: Tensor

    def __init__(
        self, learned: NameList, vocabulary: Vocabulary, common: Collection[str], with_own: NameList | None = None
    ) -> None:
        super().__init__()
        self.namer, self.common = Namer(with_own or learned), frozenset(common)
        names, vectors = self.namer.names, self.namer.vectors
        is_copied = torch.tensor([not is_common(name, self.common) for name in names])
        spellings = [(tokenize(name.name), tokenize(name.plural)) for name in names]
        last_words = torch.tensor([vocabulary.ids(words[-1] if words else "" for words in both) for both in spellings])
        last_words.masked_fill_(last_words == UNKNOWN, PAD)
        is_one_word = torch.tensor([len(singular) == 1 for singular, _ in spellings])
        traits = [
            [name.form == "count", name.form == "mass", name.form == "plural", name.kind == "place"] for name in names
        ]
        # All texts share one large direction. The user's names must not move it.
        centre = vectors[: len(learned.names)].mean(dim=0)
        tables = {
            "vectors": F.normalize(vectors - centre) * _TEXT_SCALE,
            "traits": torch.tensor(traits).float(),
            "is_copied": is_copied,
            "is_own": torch.tensor([name.own for name in names]),
            "is_telling": torch.tensor([name.level != "broad" for name in names]),
            "twins": last_words * (is_copied & is_one_word)[:, None],
            "last_words": last_words,
        }
        for key, table in tables.items():
            self.register_buffer(key, torch.cat([table, torch.zeros_like(table[:1])]), persistent=False)
        self.register_buffer("slots", torch.tensor(vocabulary.ids(SLOTS)), persistent=False)

    @property
    def width(self) -> int:
        """Of `topic_vectors`."""
        return self.vectors.shape[1] + self.traits.shape[1] + 3

    def subjects(self, grids: Tensor) -> Subjects:
        """From the frozen backbone's grids, each cell of which ends with the pooled vector."""
        return Subjects.of(self.namer(grids[:, 0, -self.vectors.shape[1] :]))

    def topic_vectors(self, subjects: Subjects) -> Tensor:
        """What the decoder is told: the name's meaning, its grammar, whether to copy it, and how sure it is."""
        names, is_copied = subjects.names, self.is_copied[subjects.names]
        sure = subjects.probabilities * (names != NO_NAME)
        facts = torch.cat([self.traits[names], torch.stack([is_copied, sure, sure * is_copied], dim=1)], dim=1)
        return torch.cat([self.vectors[names], _TRAIT_SCALE * facts], dim=1)

    def odds(self, subjects: Subjects, bonus: float) -> SlotOdds:
        names = subjects.names
        bonuses = self.is_copied[names] * (
            bonus * self.is_telling[names] * subjects.probabilities**2 + _OWN_BONUS * self.is_own[names]
        )
        return SlotOdds(bonuses.masked_fill(names == NO_NAME, IMPOSSIBLE), self.twins[names])

    def call_non_photos_by_kind(self, found: Hypotheses, subjects: Subjects) -> Hypotheses:
        """The decoder has only ever seen photos, so the caption of a chart or a page is its name alone."""
        tokens, scores = torch.full_like(found.tokens, PAD), torch.full_like(found.log_probability, IMPOSSIBLE)
        tokens[:, 0, 0], tokens[:, 0, 1:2], scores[:, 0] = self.slots[0], END, subjects.probabilities.log()
        replaced = subjects.is_non_photo & (subjects.names != NO_NAME)
        return Hypotheses(
            tokens.where(replaced[:, None, None], found.tokens), scores.where(replaced[:, None], found.log_probability)
        )

    def agreement(self, tokens: Tensor, subjects: Subjects) -> Tensor:
        """(B, 5), for the confidence: whether one caption an image has the name, and how sure that name is."""
        wanted = torch.cat([self.last_words[subjects.names], self.slots.expand(len(tokens), -1)], dim=1)
        has_name = ((tokens[:, :, None] == wanted[:, None]).any(dim=2) & (tokens != PAD)).any(dim=1)
        sure, is_copied = subjects.probabilities, self.is_copied[subjects.names]
        return torch.stack([has_name * sure, has_name, sure, is_copied * sure, is_copied * has_name * sure], dim=1)

    def spell(self, words: Sequence[str], name: int) -> list[str]:
        if name == NO_NAME:
            return [word for word in words if word not in SLOTS]
        return fill_slots(words, self.namer.names[name])


class WithSlotOdds:
    """A decoder whose slots are made likelier, until a caption has one. It searches from an encoding and SlotOdds.

    A name is a better guess than training suggests, since references call one thing by many names.
    """

    def __init__(self, decoder: Searchable[Any], slots: Tensor) -> None:
        self._decoder, self._slots = decoder, slots

    def start(self, encoded: tuple[Any, SlotOdds], width: int) -> State:
        """The decoder's state, and then whether each caption has its name."""
        state = self._decoder.start(encoded[0], width)
        return *state, state[0].new_zeros(len(state[0]), dtype=torch.bool)

    def step(self, encoded: tuple[Any, SlotOdds], state: State, words: Tensor) -> Step:
        step, (bonus, twins) = self._decoder.step(encoded[0], state[:-1], words), encoded[1]
        has_name = state[-1] | (words[:, None] == self._slots).any(dim=1)
        scores = step.log_probabilities.unflatten(0, (len(bonus), -1))
        twins = twins[:, None].expand(-1, scores.shape[1], -1)
        # A word that is the name gives its probability to the slot. Else the two would compete, or both be written.
        before = torch.logaddexp(scores[..., self._slots], scores.gather(2, twins))
        after = before + bonus[:, None, None]
        # Only a gain is normalised away. A sentence that leads up to a forbidden slot then loses, as it should.
        gain = (after.exp() - before.exp()).sum(dim=2, keepdim=True).clamp_min(0)
        is_named = has_name.view(len(bonus), -1, 1)
        scores.scatter_(2, twins, IMPOSSIBLE).index_copy_(2, self._slots, after.masked_fill(is_named, IMPOSSIBLE))
        scores -= (gain * ~is_named).log1p()
        return step._replace(state=(*step.state, has_name))
