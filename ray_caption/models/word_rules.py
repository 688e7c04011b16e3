"""Which words may come next. Beam search and sampling obey the same rules."""

import torch
from torch import Tensor

from ray_caption.data.vocabulary import END, PAD, SPECIAL_TOKENS, START, Vocabulary
from ray_caption.settings import DecodingSettings

IMPOSSIBLE = float("-inf")
# Words that leave a caption hanging. Particles that can close one ("looks on" aside: "sits down") are not here.
_DANGLING = (
    "a an the and or but of in on at to with for from by into onto near as than that which while is are "
    "his its their some through towards toward under over beside against across between atop during"
)


def cannot_end_on(vocabulary: Vocabulary) -> Tensor:
    """A mask of the tokens that no caption may end on. START is among them, so none is empty."""
    dangling = set(_DANGLING.split())
    # Captions that are nothing but such words, as labels like "A" are, must still be able to end.
    if dangling.issuperset(vocabulary.words):
        dangling = set()
    mask = torch.tensor([token in dangling for token in vocabulary.tokens])
    mask[START] = True
    return mask


def forbid_(scores: Tensor, written: Tensor, no_ending: Tensor, decoding: DecodingSettings) -> None:
    """Rule out, in `scores` (..., vocabulary), whatever must not follow the words `written` (..., length)."""
    length = written.shape[-1]
    endings = (
        scores[..., END].masked_fill(no_ending[written[..., -1]], IMPOSSIBLE)
        if length >= decoding.min_words
        else IMPOSSIBLE
    )
    scores[..., : len(SPECIAL_TOKENS)] = IMPOSSIBLE
    if length == decoding.max_words - 1:
        scores.masked_fill_(no_ending, IMPOSSIBLE)
    if decoding.no_repeats and length >= 3:
        same_start = (written[..., :-2] == written[..., -2:-1]) & (written[..., 1:-1] == written[..., -1:])
        scores.scatter_(-1, written[..., 2:].masked_fill(~same_start, PAD), IMPOSSIBLE)
    scores[..., END] = endings
