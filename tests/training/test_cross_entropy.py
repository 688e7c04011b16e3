import pytest
import torch
from torch.nn import functional as F

from ray_caption.training.loop.cpu_kernels import cross_entropy


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
def test_loss_and_gradient_are_pytorchs(smoothing, dtype, tolerance):
    torch.manual_seed(0)
    logits = (5 * torch.randn(70, 6000)).to(dtype).requires_grad_()
    targets, weights = torch.randint(6000, (70,)), torch.randn(70)
    ours = cross_entropy(logits.clone(), targets, smoothing)
    theirs = F.cross_entropy(logits.double(), targets, label_smoothing=smoothing, reduction="none")
    torch.testing.assert_close(ours.double(), theirs, rtol=min(tolerance, 1e-5), atol=0)
    gradients = [torch.autograd.grad(losses @ weights.to(losses.dtype), logits)[0] for losses in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance * 1e-4)
