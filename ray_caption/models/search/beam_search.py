"""Beam search over a whole batch: every beam of every image takes each step together."""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ray_caption.config.settings import DecodingSettings
from ray_caption.models.compat import map_tensors
from ray_caption.models.decoders.interface import Encoded, Searchable
from ray_caption.models.search.word_rules import IMPOSSIBLE, WordRules
from ray_caption.text.vocabulary import END, PAD, START

_GPU_SYNC_INTERVAL = 6  # A look at the scores makes the host wait for the GPU.


class Hypotheses(NamedTuple):
    """The captions found for each image of a batch."""

    tokens: Tensor
    """(B, beams, length), best first: the words, then END if the caption finished, then PAD."""
    log_probability: Tensor
    """(B, beams). -inf where fewer captions exist than beams."""

    def mean_log_probability(self) -> Tensor:
        return self.normalised_score(1)

    def normalised_score(self, length_penalty: float) -> Tensor:
        return self.log_probability / (self.tokens != PAD).sum(dim=2).clamp_min(1) ** length_penalty


@torch.inference_mode()
def beam_search(
    decoder: Searchable[Encoded], encoded: Encoded, rules: WordRules, decoding: DecodingSettings
) -> Hypotheses:
    """The likeliest captions of each image. No image's result depends on the others in its batch."""
    beams, max_words, keep = decoding.beam_size, decoding.max_words, 1 + decoding.alternatives
    state = decoder.start(encoded, beams)
    images, device = len(state[0]) // beams, state[0].device
    words = torch.full((images, beams), START, device=device)
    tokens = torch.full((images, beams, max_words + 1), PAD, device=device)
    scores = torch.full((images, beams), IMPOSSIBLE, device=device)
    scores[:, 0] = 0
    finished = Hypotheses(tokens[:, :keep].clone(), torch.full((images, keep), IMPOSSIBLE, device=device))
    results, places = Hypotheses(*map(torch.empty_like, finished)), torch.arange(images, device=device)

    for length in range(max_words):
        step = decoder.step(encoded, state, words.flatten())
        candidates = scores[:, :, None] + step.log_probabilities.view(len(places), beams, -1)
        rules.forbid_(candidates, tokens[:, :, :length], decoding)
        endings = candidates[:, :, END].clone()
        candidates[:, :, END] = IMPOSSIBLE
        scores, chosen = candidates.flatten(1).topk(beams)

        # A caption finishes only where its END is among the step's best, as any other word would have to be.
        bar = torch.cat([scores, endings], dim=1).topk(beams).values[:, -1:]
        ended = tokens.clone()
        ended[:, :, length] = END
        finished = _best(finished, Hypotheses(ended, endings.masked_fill(endings < bar, IMPOSSIBLE)), decoding)

        parents, words = chosen // candidates.shape[2], chosen % candidates.shape[2]
        tokens = tokens.take_along_dim(parents[:, :, None], dim=1)
        tokens[:, :, length] = words
        rows = parents + beams * torch.arange(len(places), device=device)[:, None]

        if _may_look_at_scores(device, length):
            # Scores only fall, so an image whose beams are behind its finished captions can leave the batch.
            at_best = scores[:, 0] / max_words**decoding.length_penalty
            going = (at_best > finished.normalised_score(decoding.length_penalty)[:, -1]).nonzero().flatten()
            if len(going) == 0:
                break
            if len(going) < len(places):
                results.tokens[places], results.log_probability[places] = finished
                encoded, finished, places, words, tokens, scores, rows = map_tensors(
                    itemgetter(going), (encoded, finished, places, words, tokens, scores, rows)
                )
        state = tuple(part.index_select(0, rows.flatten()) for part in step.state)

    # Unfinished captions count only for an image with no finished one.
    unfinished = Hypotheses(tokens, scores.masked_fill(finished.log_probability[:, :1].isfinite(), IMPOSSIBLE))
    results.tokens[places], results.log_probability[places] = _best(finished, unfinished, decoding)
    return results._replace(tokens=results.tokens.masked_fill(results.log_probability.isinf()[:, :, None], PAD))


def _may_look_at_scores(device: torch.device, length: int) -> bool:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # A CUDA graph takes every step, whatever the scores.
    return device.type == "cpu" or (length + 1) % _GPU_SYNC_INTERVAL == 0


def _best(first: Hypotheses, second: Hypotheses, decoding: DecodingSettings) -> Hypotheses:
    both = Hypotheses(*(torch.cat(parts, dim=1) for parts in zip(first, second, strict=True)))
    order = both.normalised_score(decoding.length_penalty).topk(1 + decoding.alternatives).indices
    return Hypotheses(both.tokens.take_along_dim(order[:, :, None], dim=1), both.log_probability.gather(1, order))
