"""The LSTM's arithmetic in parts, so that most of it can leave the time loop, and a quick dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.models.decoders.interface import State
from ray_caption.models.devices import widen

Layer = Callable[[Tensor], Tensor]
_LEVELS = 2**16


def lstm_update(gates: Tensor, memory: Tensor) -> State:
    """The next hidden state and memory."""
    input_gate, forget_gate, candidate, output_gate = widen(gates).chunk(4, dim=1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return (output_gate.sigmoid() * memory.tanh()).to(gates.dtype), memory


def for_time_loop(weight: Tensor, offsets: Tensor) -> tuple[Layer, Tensor]:
    """A linear layer without bias, whose gradient is one product at the end and not a small one each step.

    The layer's outputs, in the order of its calls, must be added to the rows of the returned offsets.
    """
    detached = weight.detach().to(offsets.dtype).contiguous()
    inputs: list[Tensor] = []

    def multiply(values: Tensor) -> Tensor:
        inputs.append(values.detach())
        return F.linear(values, detached)

    return multiply, _WeightGradient.apply(offsets, weight, inputs)


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        context.inputs = inputs  # Still empty: the loop fills it.
        return offsets.view_as(offsets)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.T @ torch.cat(context.inputs).to(gradient.dtype), None


class Dropout(nn.Dropout):
    """Quick on a CPU, where PyTorch's own takes a tenth of a training step."""

    def forward(self, values: Tensor) -> Tensor:
        if values.device.type != "cpu" or not self.training or not self.p:
            return super().forward(values)
        # Each random number of 64 bits decides four values.
        draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: values.numel()].view(values.shape)
        kept = levels >= int(self.p * _LEVELS) - _LEVELS // 2
        return values * kept.to(values.dtype).div_(1 - self.p)
