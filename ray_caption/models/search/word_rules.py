"""Which words may come next. Beam search and sampling obey the same rules."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.config.settings import DecodingSettings
from ray_caption.text.vocabulary import END, PAD, SPECIAL_TOKENS, START, Vocabulary

IMPOSSIBLE = float("-inf")
# Words that leave a caption hanging. Particles that can close one, as in "sits down", are not here.
_DANGLING = (
    "a an the and or but of in on at to with for from by into onto near as than that which while is are "
    "his its their some through towards toward under over beside against across between atop during"
)
_OTHER = {"another", "other"}
_CONJUNCTIONS = {"and", "or"}


class WordRules(nn.Module):
    """Masks over the vocabulary. It is a module so that they move to the model's device."""

    no_ending: Tensor
    """A mask of the tokens that no caption may end on. START is among them, so none is empty."""
    is_noun: Tensor
    is_other: Tensor
    is_conjunction: Tensor

    def __init__(self, vocabulary: Vocabulary, nouns: Collection[str] = ()) -> None:
        super().__init__()
        dangling = set(_DANGLING.split())
        # Captions that are nothing but such words, as labels like "A" are, must still be able to end.
        if dangling.issuperset(vocabulary.words):
            dangling = set()
        masks = {
            "no_ending": {*dangling, SPECIAL_TOKENS[START]},
            "is_noun": set(nouns),
            "is_other": _OTHER,
            "is_conjunction": _CONJUNCTIONS,
        }
        for name, words in masks.items():
            self.register_buffer(name, torch.tensor([token in words for token in vocabulary.tokens]), persistent=False)

    def forbid_(self, scores: Tensor, written: Tensor, decoding: DecodingSettings) -> None:
        """Rule out, in `scores` (..., vocabulary), whatever must not follow the words `written` (..., length)."""
        length = written.shape[-1]
        endings = (
            scores[..., END].masked_fill(self.no_ending[written[..., -1]], IMPOSSIBLE)
            if length >= decoding.min_words
            else IMPOSSIBLE
        )
        scores[..., : len(SPECIAL_TOKENS)] = IMPOSSIBLE
        if length == decoding.max_words - 1:
            scores.masked_fill_(self.no_ending, IMPOSSIBLE)
        if decoding.no_repeats and length >= 1:
            scores.scatter_(-1, written[..., -1:], IMPOSSIBLE)
        if decoding.no_repeats and length >= 2:  # "white and white"
            joined = written[..., -2:-1].masked_fill(~self.is_conjunction[written[..., -1:]], PAD)
            scores.scatter_(-1, joined, IMPOSSIBLE)
        if decoding.no_repeats and length >= 3:
            same_start = (written[..., :-2] == written[..., -2:-1]) & (written[..., 1:-1] == written[..., -1:])
            scores.scatter_(-1, written[..., 2:].masked_fill(~same_start, PAD), IMPOSSIBLE)
        if decoding.no_echoes and length >= 1:
            scores.scatter_(-1, written.masked_fill(~self._would_echo(written), PAD), IMPOSSIBLE)
        scores[..., END] = endings

    def _would_echo(self, written: Tensor) -> Tensor:
        """The written nouns that, coming next, could not be told from their earlier mention.

        "a black dog and a brown dog" and "a dog and another dog" are two dogs. "a dog with a brown dog" is a stutter.
        """
        last = written[..., -1:]
        before_each = F.pad(written[..., :-1], (1, 0), value=START)
        both_described = ~self.no_ending[last] & ~self.no_ending[before_each]
        told_apart = (both_described | self.is_other[last]) & (before_each != last) & (written != last)
        return self.is_noun[written] & ~told_apart
