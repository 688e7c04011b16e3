"""Drawing captions at random, each word by its probability."""

import torch
from torch import Tensor

from ray_caption.data.vocabulary import END, PAD, START
from ray_caption.models.decoder import Encoded, Searchable
from ray_caption.models.word_rules import forbid_
from ray_caption.settings import DecodingSettings

# Label smoothing leaves a tenth of the probability on arbitrary words, one of which would spoil most captions.
_LIKELIEST = 10


@torch.no_grad()
def sample(
    decoder: Searchable[Encoded], encoded: Encoded, no_ending: Tensor, count: int, decoding: DecodingSettings
) -> Tensor:
    """(B, count, length): the words, then END if the caption finished, then PAD."""
    state = decoder.start(encoded, count)
    tokens = torch.full((len(state[0]), decoding.max_words), PAD, device=no_ending.device)
    words, ended = torch.full_like(tokens[:, 0], START), torch.zeros_like(tokens[:, 0], dtype=torch.bool)
    for length in range(decoding.max_words):
        scores, state, _ = decoder.step(encoded, state, words)
        forbid_(scores, tokens[:, :length], no_ending, decoding)
        best = scores.topk(min(_LIKELIEST, scores.shape[1]))
        # The best of scores under Gumbel noise is a draw from their softmax.
        drawn = (best.values - torch.empty_like(best.values).exponential_().log()).argmax(dim=1, keepdim=True)
        words = best.indices.gather(1, drawn).squeeze(1)
        words.masked_fill_(best.values[:, 0].isinf(), END)  # In a tiny vocabulary, the rules can leave no word.
        tokens[:, length] = words.masked_fill(ended, PAD)
        ended |= words == END
        if ended.all():
            break
    return tokens.unflatten(0, (-1, count))
