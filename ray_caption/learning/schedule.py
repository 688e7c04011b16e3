"""The learning rate over a run."""

import math

import torch

_WARM_UP = 0.15
_START, _END = 0.04, 0.002


def set_one_cycle_rate(optimizer: torch.optim.Optimizer, peak: float, progress: float) -> None:
    """Rise to the peak, then fall along a cosine. It goes by progress in [0, 1], so there is no state to restore."""
    if progress < _WARM_UP:
        share = _START + (1 - _START) * progress / _WARM_UP
    else:
        share = _END + (1 - _END) * (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2
    for group in optimizer.param_groups:
        group["lr"] = peak * share
