"""The learning rate. It goes by progress alone, so there is no state to restore."""

import math

import torch

from ray_caption.config.settings import TrainSettings

_WARM_UP = 0.15
_START, _END = 0.04, 0.002


def one_cycle(progress: float) -> float:
    """The share of the peak rate, for progress in [0, 1]: it rises, then falls along a cosine."""
    if progress < _WARM_UP:
        return _START + (1 - _START) * progress / _WARM_UP
    return _END + (1 - _END) * (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def lr_at(epochs: float, settings: TrainSettings) -> float:
    if settings.schedule == "one_cycle":
        return settings.learning_rate * one_cycle(epochs / settings.epochs)
    return settings.learning_rate * (0.5 ** (epochs / settings.half_life) if settings.schedule == "decay" else 1)


def set_lr(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
