"""Topic extractors. Each turns grids into evidence, (B, words), which is read as -log p(word absent)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.artifacts.model_folder import ExtractorSpec


class TopicExtractor(nn.Module):
    """FCN, or multiple-instance learning (Fang et al. 2015): an image shows a word if any of its grid cells does."""

    def __init__(self, channels: int, words: int) -> None:
        super().__init__()
        self.cell = nn.Linear(channels, words)

    def forward(self, grids: Tensor) -> Tensor:
        """Noisy-OR: p(absent) is the product over cells of 1 - sigmoid(cell)."""
        return F.softplus(self.cell(grids).float()).sum(dim=1)

    @torch.no_grad()
    def start_at_prior(self, prior: Tensor, cells: int) -> None:
        """Make every image show each word with its prior probability."""
        self.cell.weight.zero_()
        self.cell.bias.copy_(torch.expm1(-torch.log1p(-prior) / cells).log())


class RankingExtractor(TopicExtractor):
    """RK: the same layer on the mean of the grid, so it knows nothing of places."""

    def forward(self, grids: Tensor) -> Tensor:
        return super().forward(grids.mean(dim=1, keepdim=True))


class NeighbourExtractor(nn.Module):
    """k-NN: the term frequency of each word in the captions of the most similar training images."""

    features: Tensor
    counts: Tensor

    def __init__(self, channels: int, words: int, examples: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.register_buffer("features", torch.zeros(examples, channels))
        self.register_buffer("counts", torch.zeros(examples, words))

    def forward(self, grids: Tensor, hidden: Tensor | None = None) -> Tensor:
        """`hidden`, (B, examples), marks the examples that an image must not see."""
        similarity = F.normalize(grids.mean(dim=1)) @ self.features.T
        if hidden is not None:
            similarity = similarity.masked_fill(hidden, -torch.inf)
        nearest = similarity.topk(min(self.neighbours, len(self.features)))
        return (self.counts[nearest.indices].float() * nearest.values.isfinite()[:, :, None]).mean(dim=1)


def build_extractor(spec: ExtractorSpec, channels: int, words: int) -> nn.Module | None:
    """None where topics are given and not seen."""
    if spec.source == "knn":
        return NeighbourExtractor(channels, words, spec.examples, spec.neighbours)
    return None if spec.given else (RankingExtractor if spec.source == "rk" else TopicExtractor)(channels, words)


def noisy_or_loss(evidence: Tensor, present: Tensor) -> Tensor:
    """The cross-entropy of each word, kept in log space."""
    return torch.where(present, -torch.log(-torch.expm1(-evidence.clamp_min(1e-12))), evidence)


def ranking_loss(evidence: Tensor, present: Tensor) -> Tensor:
    """For each present word, the log of one more than its soft rank among the absent ones: WARP, without sampling."""
    evidence = evidence.clamp_min(1e-12)
    logits = evidence + torch.log(-torch.expm1(-evidence))
    rivals = logits.masked_fill(present, -1e4).logsumexp(dim=-1, keepdim=True)
    return F.softplus(rivals - logits) * present


def best_topics(evidence: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and indices of the likeliest words, ranked by evidence because probabilities saturate."""
    best = evidence.topk(min(count, evidence.shape[-1]))
    return -torch.expm1(-best.values), best.indices
