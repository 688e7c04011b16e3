"""The multiple-instance topic extractor (Fang et al. 2015): an image shows a word if any of its grid cells does."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STORED_TOPICS = 20


class TopicExtractor(nn.Module):
    def __init__(self, channels: int, words: int) -> None:
        super().__init__()
        self.cell = nn.Linear(channels, words)

    def forward(self, grids: Tensor) -> Tensor:
        """-log p(word absent), (B, words). Noisy-OR: p(absent) is the product over cells of 1 - sigmoid(cell)."""
        return F.softplus(self.cell(grids).float()).sum(dim=1)

    @torch.no_grad()
    def start_at_prior(self, prior: Tensor, cells: int) -> None:
        """Make every image show each word with its prior probability."""
        self.cell.weight.zero_()
        self.cell.bias.copy_(torch.expm1(-torch.log1p(-prior) / cells).log())


def noisy_or_loss(evidence: Tensor, present: Tensor) -> Tensor:
    """The cross-entropy of each word, kept in log space."""
    return torch.where(present, -torch.log(-torch.expm1(-evidence.clamp_min(1e-12))), evidence)


def best_topics(evidence: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and indices of the likeliest words, ranked by evidence because probabilities saturate."""
    best = evidence.topk(min(count, evidence.shape[-1]))
    return -torch.expm1(-best.values), best.indices
