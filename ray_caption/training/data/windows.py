"""The order of an epoch. It is planned from the seed alone, so all workers agree on it without talking.

A window is a run of batches that is read at once. Row groups are shuffled, then images within each window: near
enough to a full shuffle, while memory holds only a few windows.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.artifacts.training_run import Stretch
from ray_caption.models.devices import to_device
from ray_caption.storage.threads import map_ahead
from ray_caption.training.data.stores import Indices, InputStore

Window = list[Indices]
WindowReader = Callable[[Sequence[InputStore]], Iterator[NDArray[Any]]]
"""Reads each store, in order."""

_WINDOW_IMAGES = 512


def read_in_process(stores: Sequence[InputStore]) -> Iterator[NDArray[Any]]:
    """A thread reads the next window while this one is in use."""
    return map_ahead(lambda store: store.read(), stores, ahead=1)


def shuffled_windows(
    store: InputStore, images: Indices, batch_size: int, seed: Sequence[int], rank: int = 0, workers: int = 1
) -> list[Window]:
    """One worker's share of an epoch. Every image is dealt once, and every worker gets the same number of steps."""
    random = np.random.default_rng(seed)
    groups = store.groups(images)
    order = images[np.argsort(random.permutation(groups.max() + 1)[groups], kind="stable")]
    steps = min(math.ceil(len(images) / batch_size), len(images) // workers)
    share = np.array_split(order, workers)[rank]
    windows = _as_windows(np.array_split(share, steps))
    return [np.array_split(random.permutation(np.concatenate(window)), len(window)) for window in windows]


class EpochPlan(NamedTuple):
    """What one worker has left to do of an epoch."""

    windows: list[Window]
    steps: int
    """Of a whole epoch at this batch size. The windows hold the last of them."""

    @property
    def steps_done(self) -> int:
        return self.steps - sum(map(len, self.windows))


def plan_epoch(
    store: InputStore, images: Indices, seed: Sequence[int], stretches: Sequence[Stretch], rank: int
) -> EpochPlan:
    """The rest of the last stretch. Each stretch deals out the images that those before it did not reach."""

    def rest_of(stretch: Stretch, left: Indices, rank: int) -> EpochPlan:
        # Every worker needs an image in every step, so the last few may have to be shared.
        dealt = np.resize(left, max(len(left), stretch.workers))
        windows = shuffled_windows(store, dealt, stretch.batch_size, seed, rank, stretch.workers)
        own_steps = sum(map(len, windows))
        steps = max(own_steps, round(own_steps * len(images) / len(dealt)))
        return EpochPlan(_skip(windows, stretch.steps_done(steps) - (steps - own_steps)), steps)

    left = images
    for stretch in stretches[:-1]:
        rests = (rest_of(stretch, left, each).windows for each in range(stretch.workers))
        left = np.unique(np.concatenate([batch for windows in rests for window in windows for batch in window]))
    return rest_of(stretches[-1], left, rank)


def _skip(windows: list[Window], batches: int) -> list[Window]:
    """The windows without their first few batches."""
    starts = itertools.accumulate(map(len, windows), initial=0)
    rests = (window[max(0, batches - start) :] for window, start in zip(windows, starts, strict=False))
    return list(filter(None, rests))


def ordered_windows(images: Indices, batch_size: int) -> list[Window]:
    return _as_windows([images[start : start + batch_size] for start in range(0, len(images), batch_size)])


def _as_windows(batches: list[Indices]) -> list[Window]:
    length = max(1, _WINDOW_IMAGES // len(batches[0])) if batches else 1
    return [batches[start : start + length] for start in range(0, len(batches), length)]


class TimedReader:
    """A WindowReader that counts how long its reader has waited."""

    def __init__(self, reader: WindowReader) -> None:
        self._reader, self.seconds = reader, 0.0

    def __call__(self, stores: Sequence[InputStore]) -> Iterator[NDArray[Any]]:
        asked = time.monotonic()
        for grids in self._reader(stores):
            self.seconds += time.monotonic() - asked
            yield grids
            asked = time.monotonic()


def stream_batches(
    store: InputStore, windows: Sequence[Window], reader: WindowReader, device: torch.device
) -> Iterator[tuple[Indices, Tensor]]:
    """Each batch's images with their grids or pixels, in float32."""
    for window, grids in zip(
        windows, reader([store.select(np.concatenate(window)) for window in windows]), strict=True
    ):
        start = 0
        for images in window:
            yield images, to_device(grids[start : start + len(images)], device).float()
            start += len(images)
