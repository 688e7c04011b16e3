"""Cross-entropy over a large vocabulary. On a CPU, PyTorch's own spends its time moving the logits through memory."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ray_caption.models.devices import widen

_CACHED_LOGITS = 200_000


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Each row's loss. It may overwrite the logits."""
    if logits.device.type == "cpu":
        return _InPlace.apply(logits, targets, smoothing)
    return F.cross_entropy(widen(logits), targets, label_smoothing=smoothing, reduction="none")


class _InPlace(torch.autograd.Function):
    """Takes pieces that stay in the cache, and leaves each piece's gradient where its logits were."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        words = logits.shape[1]
        rows, losses = max(1, _CACHED_LOGITS // words), []
        context.gradient = logits.detach()
        for piece, right in zip(context.gradient.split(rows), targets[:, None].split(rows), strict=True):
            widened = widen(piece).contiguous()
            scores = widened.log_softmax(dim=1)
            losses.append(-(1 - smoothing) * scores.gather(1, right)[:, 0] - smoothing * scores.mean(dim=1))
            # The gradient is the predicted distribution, less the smoothed true one.
            predicted = widened.softmax(dim=1)
            predicted.scatter_(1, right, predicted.gather(1, right) - (1 - smoothing))
            torch.sub(predicted, smoothing / words, out=piece)
        return torch.cat(losses)

    @staticmethod
    def backward(context: Any, by_row: Tensor) -> tuple[Tensor, None, None]:
        gradient = context.gradient
        del context.gradient  # A second pass must fail, as it would scale the gradient again.
        return gradient.mul_(by_row[:, None]), None, None
