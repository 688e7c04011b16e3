"""Linear layers and a cross-entropy that train faster on a CPU. They compute what PyTorch's own do."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.models.devices import widen

_FLOATS_IN_A_CACHE_LINE = 16
_WIDE = 1024
_CACHED_LOGITS = 200_000


def speed_up_linear_layers(network: nn.Module, dtype: torch.dtype) -> None:
    for layer in network.modules():
        if not isinstance(layer, nn.Linear):
            continue
        is_wide_and_ragged = layer.out_features > _WIDE and layer.out_features % _FLOATS_IN_A_CACHE_LINE
        if dtype == torch.bfloat16:
            layer.forward = functools.partial(_in_few_shapes, layer)  # type: ignore[method-assign]
        elif is_wide_and_ragged and layer.bias is not None:
            layer.forward = functools.partial(_in_aligned_rows, layer)  # type: ignore[method-assign]


def _in_few_shapes(layer: nn.Linear, values: Tensor) -> Tensor:
    """Round the rows up a little. A CPU compiles a bfloat16 kernel for each new shape, and batches vary in words."""
    rows = len(values)
    extra = -rows % (8 if rows < 256 else 32) if rows > 32 else 0
    padded = F.pad(values, (0, 0) * (values.ndim - 1) + (0, extra)) if extra else values
    outputs = F.linear(padded, layer.weight, layer.bias)
    return outputs[:rows] if extra else outputs


def _in_aligned_rows(layer: nn.Linear, values: Tensor) -> Tensor:
    """Start each row of the output on a cache line. Threads take twice as long over a vocabulary of an odd size."""
    if values.ndim != 2:
        return F.linear(values, layer.weight, layer.bias)
    return _AlignedLinear.apply(values, layer.weight, layer.bias)


class _AlignedLinear(torch.autograd.Function):
    """Autograd cannot follow a product into memory that the caller chose, so the gradients are written out."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(values, weight)
        row_length = math.ceil(len(weight) / _FLOATS_IN_A_CACHE_LINE) * _FLOATS_IN_A_CACHE_LINE
        outputs = values.new_empty_strided((len(values), len(weight)), (row_length, 1))
        return torch.addmm(bias, values, weight.T, out=outputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ values, gradient.sum(dim=0)


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Each row's loss. It may overwrite the logits, as PyTorch's own spends its time moving them through memory."""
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
