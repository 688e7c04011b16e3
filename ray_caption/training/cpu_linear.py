"""Linear layers that train faster on a CPU. They compute what `nn.Linear` does."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FLOATS_IN_A_CACHE_LINE = 16
_WIDE = 1024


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
