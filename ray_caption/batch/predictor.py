"""What the batch job needs from a model. The job knows nothing else about it."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.batch.staging import Staging
from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.images.formats import DecodeOptions, ImageFormat
from ray_caption.images.loading import images_of, load_blocks

Predictor = Callable[[Any, Sequence[str]], Mapping[str, pa.Array]]
"""Takes `Images` in its spec's format, with its spec's `texts`, and returns columns with one value per image.

To fail single images, it adds the columns `error` and `error_kind`.
"""
INPUT_TOKENS, OUTPUT_TOKENS = "_input_tokens", "_output_tokens"
"""Columns that a predictor may add. They are summed for the run, and not stored."""
MODEL_SECONDS, PRECISION = "_model_seconds", "_precision"
"""Columns of every result block: the model's time per image, and the precision that it ran in."""


class PredictorSpec(Protocol):
    """A model as the driver sees it. It is picklable, and imports torch only in `build`."""

    @property
    def inputs(self) -> ImageFormat:
        """How images must be decoded for it."""

    @property
    def needs(self) -> ActorNeeds:
        return ActorNeeds()

    def texts(self, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """What the predictor is told with each image: its `uri`, or for some models a prompt."""
        return [row["uri"] for row in rows]

    def precision_on(self, device: str) -> str:
        """The precision that it runs in on "cpu" or "cuda". Raises InputError if the one asked for does not fit."""

    def build(self, device: DeviceConfig) -> Predictor:
        """Load the model. This runs in the actor."""


@dataclass(frozen=True)
class ImageWork:
    """What an executor is asked to do with a plan's images."""

    verb: str
    """For the log, as in "Captioning 20 images"."""
    folder: str | None
    """Where the job may keep its `_ray/` folder. None if it is to write nothing."""
    model: PredictorSpec
    settings: BatchSettings
    column_names: Mapping[str, str] = field(default_factory=dict)
    """The output's names for the predictor's columns, where they differ."""
    staging: Staging | None = None
    """If set, workers may write the rows themselves, and return only what `Staging.stage` yields."""
    urls: UrlSettings | None = None
    """Without these, no URL is fetched."""

    @property
    def decode_options(self) -> DecodeOptions:
        return self.model.inputs.decode_options(self.settings.max_pixels)

    def device_config(self, device: str, threads: int, workers: int = 1) -> DeviceConfig:
        precision, settings = self.model.precision_on(device), self.settings
        return DeviceConfig(device, precision, threads, settings.compile, workers, settings.batch_size)

    def batch_size(self, device: str) -> int | None:
        needs = self.model.needs
        return self.settings.batch_size or (needs.gpu_batch if device == "cuda" else needs.cpu_batch)

    def loader(self, block_rows: int, loaders: int = 1) -> Callable[[pa.Table], Iterator[pa.Table]]:
        """From a task's items to blocks of images. It does not hold the model, so it is small to send."""
        urls = self.urls and self.urls.shared_by(loaders)
        return functools.partial(
            load_blocks, options=self.decode_options, settings=self.settings, rows_each=block_rows, urls=urls
        )


class BlockPredictor:
    """A work's model, loaded on one device. It turns a block of images into a block of results."""

    def __init__(self, work: ImageWork, device: DeviceConfig) -> None:
        self._work, self._precision = work, device.precision
        self._predictor = work.model.build(device)
        self._last_end = 0.0

    def __call__(self, block: pa.Table) -> pa.Table:
        """Swap a block's images for the predictor's columns, which are null in failed rows."""
        started, options = time.monotonic(), self._work.decode_options
        rows = np.flatnonzero(block["error"].is_null().to_numpy())
        if not len(rows) and not options.jpeg_quality:
            rows = np.array([0])  # A network takes no empty batch. Blank pixels give the columns their types.
        images = images_of(block, rows, options)
        block = block.drop_columns("_image")
        predicted = self._predictor(images, self._work.model.texts(block.take(rows).to_pylist()))
        results = _with_predictions(block, predicted, self._work.column_names)
        # Blocks that wait for a server overlap, and no second may count twice.
        started, self._last_end = max(started, self._last_end), time.monotonic()
        seconds_each = (self._last_end - started) / len(block)
        results = results.append_column(MODEL_SECONDS, pa.repeat(seconds_each, len(block)))
        return results.append_column(PRECISION, pa.repeat(self._precision, len(block)))


def _with_predictions(block: pa.Table, predicted: Mapping[str, pa.Array], names: Mapping[str, str]) -> pa.Table:
    """`predicted` has values only for the images that could be read."""
    columns, readable = dict(predicted), block["error"].is_null().to_numpy()
    places = np.cumsum(readable) - 1
    for name in sorted(columns.keys() & {INPUT_TOKENS, OUTPUT_TOKENS}):  # A failed image is paid for too.
        block = block.append_column(name, columns.pop(name).take(pa.array(places, mask=~readable)))
    for name in columns.keys() & {"error", "error_kind"}:
        either = pc.coalesce(block[name], columns.pop(name).take(pa.array(places, mask=~readable)))
        block = block.set_column(block.column_names.index(name), name, either)
    positions = pa.array(places, mask=block["error"].is_valid().to_numpy())
    for name, values in columns.items():
        block = block.append_column(names.get(name, name), values.take(positions))
    return block
