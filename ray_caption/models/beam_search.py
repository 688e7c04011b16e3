"""Beam search over a whole batch: every beam of every image takes each step together."""

from typing import NamedTuple

import torch
from torch import Tensor

from ray_caption.data.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from ray_caption.models.decoder import Decoder, Encoded

# Words that leave a caption hanging. Particles that can close one ("looks on" aside: "sits down") are not here.
_DANGLING = (
    "a an the and or but of in on at to with for from by into onto near as than that which while is are "
    "his its their some through towards toward under over beside against across between atop during"
)
_IMPOSSIBLE = float("-inf")


class Found(NamedTuple):
    tokens: Tensor
    """(B, beams, length), best first: the words, then END if the caption finished, then PAD."""
    log_probability: Tensor
    """(B, beams). -inf where fewer captions exist than beams."""

    def mean_log_probability(self) -> Tensor:
        return self.log_probability / (self.tokens != PAD).sum(dim=2).clamp_min(1)


def cannot_end_on(vocabulary: Vocabulary) -> Tensor:
    """A mask of the tokens that no caption may end on. START is among them, so none is empty."""
    dangling = set(_DANGLING.split())
    # Captions that are nothing but such words, as labels like "A" are, must still be able to end.
    if dangling.issuperset(vocabulary.words):
        dangling = set()
    mask = torch.tensor([token in dangling for token in vocabulary.tokens])
    mask[START] = True
    return mask


@torch.inference_mode()
def beam_search(
    decoder: Decoder[Encoded], encoded: Encoded, no_ending: Tensor, beams: int, max_words: int, keep: int = 1
) -> Found:
    """The `keep` likeliest captions of each image. No image's result depends on the others in its batch."""
    state = decoder.start(encoded, beams)
    images, device = len(state[0]) // beams, no_ending.device
    first_rows = torch.arange(images, device=device)[:, None] * beams
    words = torch.full((images, beams), START, device=device)
    tokens = torch.full((images, beams, max_words + 1), PAD, device=device)
    scores = torch.full((images, beams), _IMPOSSIBLE, device=device)
    scores[:, 0] = 0
    finished = Found(tokens[:, :keep].clone(), torch.full((images, keep), _IMPOSSIBLE, device=device))

    for length in range(max_words):
        step = decoder.step(encoded, state, words.flatten())
        candidates = scores[:, :, None] + step.log_probabilities.view(images, beams, -1)
        candidates[:, :, [PAD, START, UNKNOWN]] = _IMPOSSIBLE
        candidates[:, :, END].masked_fill_(no_ending[words], _IMPOSSIBLE)
        if length == max_words - 1:
            candidates.masked_fill_(no_ending, _IMPOSSIBLE)

        # A caption finishes only where its END is among the step's best, as any other word would have to be.
        endings = candidates[:, :, END].clone()
        endings.masked_fill_(endings < candidates.flatten(1).topk(beams).values[:, -1:], _IMPOSSIBLE)
        ended = tokens.clone()
        ended[:, :, length] = END
        finished = _best(finished, Found(ended, endings), keep)

        candidates[:, :, END] = _IMPOSSIBLE
        scores, chosen = candidates.flatten(1).topk(beams)
        parents, words = (first_rows + chosen // len(no_ending)).flatten(), chosen % len(no_ending)
        state = tuple(part[parents] for part in step.state)
        tokens = tokens.flatten(0, 1)[parents].view_as(tokens)
        tokens[:, :, length] = words
        # Scores only fall, so a beam that is behind now can never catch up.
        if (scores[:, 0] <= finished.log_probability[:, -1]).all():
            break

    # Unfinished captions count only for an image with no finished one.
    any_finished = finished.log_probability[:, :1].isfinite()
    found = _best(finished, Found(tokens, scores.masked_fill(any_finished, _IMPOSSIBLE)), keep)
    return Found(found.tokens.masked_fill(found.log_probability.isinf()[:, :, None], PAD), found.log_probability)


def _best(first: Found, second: Found, keep: int) -> Found:
    scores, order = torch.cat([first.log_probability, second.log_probability], dim=1).topk(keep)
    return Found(torch.cat([first.tokens, second.tokens], dim=1).take_along_dim(order[:, :, None], dim=1), scores)
