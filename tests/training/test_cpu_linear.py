import copy

import pytest
import torch
from torch import nn

from ray_caption.training.loop.cpu_kernels import cross_entropy, speed_up_linear_layers

WORDS = 1031


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 37, 300])
def test_the_loss_and_gradients_are_those_of_a_plain_layer(dtype, rows):
    torch.manual_seed(0)
    plain = nn.Linear(8, WORDS, dtype=torch.float64)
    fast = copy.deepcopy(plain)
    speed_up_linear_layers(fast, dtype)
    values, targets = torch.randn(rows, 8, dtype=torch.float64, requires_grad=True), torch.randint(WORDS, (rows,))

    def outcome(layer):
        losses = cross_entropy(layer(values), targets, 0.1)
        return losses, *torch.autograd.grad(losses.sum(), [values, *layer.parameters()])

    torch.testing.assert_close(outcome(fast), outcome(plain))


def test_each_row_of_logits_starts_on_a_cache_line():
    layer = nn.Linear(8, WORDS)
    speed_up_linear_layers(layer, torch.float32)
    assert {row.data_ptr() % 64 for row in layer(torch.randn(5, 8))} == {0}
    assert layer(torch.randn(2, 5, 8)).shape == (2, 5, WORDS)
