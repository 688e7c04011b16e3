"""The order of an epoch. It is planned from the seed alone, so all workers agree on it without talking.

A window is a run of batches that is read at once. Row groups are shuffled, then images within each window: near
enough to a full shuffle, while memory holds only a few windows.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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


def skip(windows: list[Window], batches: int) -> list[Window]:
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
