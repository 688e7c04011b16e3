"""What a decoder attended to while it wrote a caption."""

from collections import defaultdict

import torch
from torch import Tensor

from ray_caption.data.vocabulary import PAD, START
from ray_caption.models.decoder import Encoded, Searchable


@torch.inference_mode()
def replay(decoder: Searchable[Encoded], encoded: Encoded, tokens: Tensor) -> dict[str, Tensor]:
    """For one caption an image, (B, length): each kind of weights under which each token came, (B, length, n)."""
    state, words, steps = decoder.start(encoded, 1), torch.full_like(tokens[:, 0], START), defaultdict(list)
    for written in tokens.T:
        if (written == PAD).all():
            break
        _, state, attention = decoder.step(encoded, state, words)
        words = written
        for kind, weights in attention.items():
            steps[kind].append(weights.float())
    return {kind: torch.stack(weights, dim=1).cpu() for kind, weights in steps.items()}
