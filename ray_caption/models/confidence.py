"""How likely a caption is to fit its image. Training fits the estimate on the validation split."""

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.models.search.beam_search import Hypotheses
from ray_caption.text.vocabulary import PAD


class Confidence(nn.Module):
    """A logistic regression on a few signals that captioning has already paid for.

    No validation photo is a chart or a blank page, so the regression cannot learn that the model fails on those.
    Its result is therefore also damped for any image that is far from all the training images.
    """

    mean: Tensor
    """Of the training images' pooled grids."""
    centroids: Tensor
    """Unit vectors, each the direction from `mean` to a cluster of training images."""
    word_surprisal: Tensor
    """Minus the log of each word's share of the training captions."""
    weights: Tensor
    bias: Tensor
    familiar: Tensor
    """The familiarity at which the damping is total, and that at which it ends."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, value in tensors.items():
            self.register_buffer(name, value.float())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Confidence":
        return cls(safetensors.torch.load(data))

    def to_bytes(self) -> bytes:
        tensors = self.state_dict() | {"centroids": self.centroids.half()}
        return safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})

    def nearest_cluster(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's cosine to the nearest centroid, and which one that is."""
        direction = F.normalize(grids.mean(dim=1, dtype=torch.float32) - self.mean)
        return (direction @ self.centroids.T).max(dim=1)

    def signals(self, grids: Tensor, found: Hypotheses, seen: Tensor, agreement: Tensor | None) -> Tensor:
        """A row for each image's first caption. Familiarity is first.

        `seen` is from `CaptioningModel.words_seen`, and `agreement` from `Copier.agreement`.
        """
        familiarity, _ = self.nearest_cluster(grids)
        tokens, log_probability = found.tokens[:, 0], found.log_probability[:, 0].float()
        is_word = tokens != PAD
        length = is_word.sum(dim=1).clamp_min(1)
        surprisal = self.word_surprisal[tokens] * is_word
        # The extractor is a second opinion. That it also sees "zebra" says more than that it also sees "man".
        support = (surprisal * seen.gather(1, tokens)).sum(dim=1)
        # What it sees and the caption leaves out is a sign of a busy photo, or of the wrong subject.
        left_out = (self.word_surprisal * seen).sum(dim=1) - support
        per_word = torch.stack([log_probability, surprisal.sum(dim=1)]) / length
        signals = torch.stack([familiarity, support, left_out, *per_word, length], dim=1)
        return signals if agreement is None else torch.cat([signals, agreement], dim=1)

    def undamped(self, signals: Tensor) -> Tensor:
        return torch.sigmoid(signals @ self.weights + self.bias)

    def forward(self, grids: Tensor, found: Hypotheses, seen: Tensor, agreement: Tensor | None) -> Tensor:
        signals = self.signals(grids, found, seen, agreement)
        low, high = self.familiar
        damping = ((signals[:, 0] - low) / (high - low)).clamp(0, 1)
        if agreement is not None:  # An unfamiliar thing is no mystery if the caption has its name, and that is sure.
            damping = torch.maximum(damping, agreement[:, 0])
        return (self.undamped(signals) * damping).nan_to_num(0)
