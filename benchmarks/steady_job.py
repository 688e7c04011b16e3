"""The rate of `caption` in the middle of a long job.

Loaders decode a thousand photos ahead of the model. A short job would have decoded them all before it was timed.
So the job gets more photos than are timed, and is stopped early.
"""

import itertools
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import ray_caption
from ray_caption.progress import Meter

CORES = os.cpu_count()
SPARE_PHOTOS = 1500 * CORES
_WARM_UP_SHARE = 0.2


class _Enough(BaseException):
    pass


def copies(photos: Path, folder: Path, count: int) -> Path:
    folder.mkdir()
    for number, photo in zip(range(count), itertools.cycle(sorted(photos.glob("*.jpg")))):
        shutil.copy(photo, folder / f"{number:06d}.jpg")
    return folder


def rate(folder: str, images: int, model: str, precision: str = "auto") -> float:
    """Images a second over the first `images` of the folder, which must hold `SPARE_PHOTOS` more."""
    reached: dict[int, float] = {}
    update = Meter.update

    def note(meter: Meter, done: int, text: str = "") -> None:
        update(meter, done, text)
        if meter.label == "Working" and done >= _WARM_UP_SHARE * images:
            assert text.startswith("0 errors"), text
            reached.setdefault(done, time.monotonic())
            if done >= images:
                raise _Enough

    Meter.update = note
    with tempfile.TemporaryDirectory() as output, suppress(_Enough):
        ray_caption.caption(folder, output, model=model, precision=precision)
    # Blocks come in bursts, one from each worker, so each end is the mean of such a round.
    marks, workers = list(reached.items()), 1 if model.startswith("hf:") else CORES
    done, seconds = np.mean(marks[-workers:], axis=0) - np.mean(marks[:workers], axis=0)
    return done / seconds
