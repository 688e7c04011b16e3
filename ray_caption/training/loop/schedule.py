"""The learning rate. It goes by progress alone, so there is no state to restore."""

import math
from typing import NamedTuple

import torch

_WARM_UP = 0.15
_START, _END = 0.04, 0.002


class Schedule(NamedTuple):
    """How a run's learning rate moves."""

    shape: str
    """As in `train.schedule`."""
    rate: float
    """The highest."""
    epochs: int
    half_life: float


def one_cycle(progress: float) -> float:
    """The share of the peak rate, for progress in [0, 1]: it rises, then falls along a cosine."""
    if progress < _WARM_UP:
        return _START + (1 - _START) * progress / _WARM_UP
    return _END + (1 - _END) * (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def lr_at(epochs: float, schedule: Schedule) -> float:
    if schedule.shape == "one_cycle":
        return schedule.rate * one_cycle(epochs / schedule.epochs)
    return schedule.rate * (0.5 ** (epochs / schedule.half_life) if schedule.shape == "decay" else 1)


def set_lr(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
