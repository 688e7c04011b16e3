"""Several decoders as one: each word's probability is the mean of theirs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ray_caption.models.decoders.interface import Decoder, State, Step


class Ensemble:
    """What it searches from is the tuple of its members' own encodings."""

    def __init__(self, members: Sequence[Decoder[Any]]) -> None:
        self._members = members
        self._state_sizes: list[int] = []

    def start(self, encoded: tuple[Any, ...], width: int) -> State:
        states = [member.start(own, width) for member, own in zip(self._members, encoded, strict=True)]
        self._state_sizes = list(map(len, states))
        return tuple(itertools.chain(*states))

    def step(self, encoded: tuple[Any, ...], state: State, words: Tensor) -> Step:
        parts = iter(state)
        states = [tuple(itertools.islice(parts, size)) for size in self._state_sizes]
        steps = [
            member.step(own, part, words) for member, own, part in zip(self._members, encoded, states, strict=True)
        ]
        if len(steps) == 1:
            return steps[0]
        mean = torch.stack([step.log_probabilities for step in steps]).logsumexp(dim=0) - math.log(len(steps))
        return Step(mean, tuple(itertools.chain(*(step.state for step in steps))), steps[0].attention)
