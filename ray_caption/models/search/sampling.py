"""Drawing captions at random, each word by its probability."""

from collections.abc import Sequence

import numpy as np
import torch

from ray_caption.config.settings import DecodingSettings
from ray_caption.models.decoders.interface import Encoded, Searchable
from ray_caption.models.search.beam_search import Hypotheses
from ray_caption.models.search.word_rules import WordRules
from ray_caption.text.vocabulary import END, PAD, START

# Label smoothing leaves a tenth of the probability on arbitrary words, one of which would spoil most captions.
_LIKELIEST = 10


@torch.no_grad()
def sample(
    decoder: Searchable[Encoded], encoded: Encoded, rules: WordRules, decoding: DecodingSettings, seeds: Sequence[int]
) -> Hypotheses:
    """Each image's captions, in the order drawn. They depend on its own seed, and not on its batch."""
    count, choices = 1 + decoding.alternatives, min(_LIKELIEST, len(rules.no_ending))
    device = rules.no_ending.device
    shape = (count, decoding.max_words, choices)
    noise = np.concatenate([np.random.default_rng((decoding.seed, seed)).gumbel(size=shape) for seed in seeds])
    gumbel = torch.tensor(noise, dtype=torch.float32, device=device)
    state = decoder.start(encoded, count)
    tokens = torch.full(noise.shape[:2], PAD, device=device)
    words, ended = torch.full_like(tokens[:, 0], START), torch.zeros_like(tokens[:, 0], dtype=torch.bool)
    totals = torch.zeros_like(gumbel[:, 0, 0])
    for length in range(decoding.max_words):
        scores, state, _ = decoder.step(encoded, state, words)
        rules.forbid_(scores, tokens[:, :length], decoding)
        best = scores.topk(choices)
        # The best of scores under Gumbel noise is a draw from their softmax.
        drawn = (best.values / decoding.temperature + gumbel[:, length]).argmax(dim=1, keepdim=True)
        score, words = (each.gather(1, drawn).squeeze(1) for each in best)
        words.masked_fill_(score.isinf(), END)  # In a tiny vocabulary, the rules can leave no word.
        tokens[:, length] = words.masked_fill(ended, PAD)
        totals += score.masked_fill(ended | score.isinf(), 0)
        ended |= words == END
        if ended.all():
            break
    return Hypotheses(tokens.unflatten(0, (-1, count)), totals.view(-1, count))
