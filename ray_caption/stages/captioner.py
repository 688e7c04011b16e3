"""Captioning in the caller's own process, without Ray."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ray_caption.batch.reading import read_image
from ray_caption.data.images import decode_image, square_pixels
from ray_caption.errors import InputError
from ray_caption.inference.columns import CaptionColumns
from ray_caption.inference.engine import Engine, choose_precision
from ray_caption.models.folder import STARTER_MODEL, load_model
from ray_caption.settings import BatchSettings, CaptionSettings, DecodingSettings, parse
from ray_caption.stages.recipe import check_decoding, check_models, check_precision_fits, frozen_backbones
from ray_caption.storage import files

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8]

_BATCH = 32


@dataclass(frozen=True)
class Caption:
    text: str
    score: float
    """The mean log-probability of its words."""
    topics: list[str]
    alternatives: list[str]


class Captioner:
    """A model, or an ensemble, loaded once. `decoding` takes the decoding settings of `caption`, such as `beam_size`.

    It runs on the GPU if there is one, unless `device` is "cpu". Use one in each thread.
    """

    def __init__(
        self,
        model: files.PathLike | Sequence[files.PathLike] = STARTER_MODEL,
        *,
        device: str | None = None,
        precision: str = "auto",
        **decoding: Any,
    ) -> None:
        chosen, search = (
            parse(CaptionSettings, {"model": model, "precision": precision}),
            parse(DecodingSettings, decoding),
        )
        devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        if device not in (None, *devices):
            raise InputError(f"There is no device {device} here. Use {' or '.join(devices)}.")
        names, device = chosen.model or [STARTER_MODEL], device or devices[0]
        models = list(map(load_model, names))
        check_decoding(search)
        check_models(models, names, topics=None)
        calibrated = check_precision_fits(models, precision)
        engine = Engine(device, choose_precision(precision, device, calibrated), torch.get_num_threads())
        self._columns = CaptionColumns(engine, frozen_backbones(models), models, search)
        self._options = models[0].description.backbone.preprocessing.decode_options(BatchSettings().max_pixels)

    @overload
    def caption(self, images: ImageLike) -> Caption: ...  # type: ignore[overload-overlap]
    @overload
    def caption(self, images: Sequence[ImageLike]) -> list[Caption]: ...
    def caption(self, images: ImageLike | Sequence[ImageLike]) -> Caption | list[Caption]:
        """An image is a path, a `uri`, a file's bytes, a PIL image or an array. An unreadable one raises InputError."""
        if isinstance(images, str | os.PathLike | bytes | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim in (2, 3)
        ):
            return self.caption([images])[0]
        listed: list[Any] = list(images)
        batches = (listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH))
        return [caption for batch in batches for caption in self._of_pixels(list(map(self._pixels, batch)))]

    def _pixels(self, image: ImageLike) -> NDArray[np.uint8]:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
        try:
            data = read_image(name) if isinstance(image, str | os.PathLike) else image
            data = Image.fromarray(data) if isinstance(data, np.ndarray) else data
            if not isinstance(data, bytes | Image.Image):
                raise TypeError(f"it is {type(data).__name__}, not a path, bytes, a PIL image or an array")
            square = (
                decode_image(data, self._options)
                if isinstance(data, bytes)
                else square_pixels(data.copy(), self._options)
            )
        except ConnectionError:
            raise
        except Exception as error:  # Decoders raise anything.
            raise InputError(
                f"{name} cannot be read: {str(getattr(error, 'strerror', None) or error).rstrip('.')}."
            ) from None
        return np.frombuffer(square, np.uint8).reshape(self._options.size, self._options.size, 3)

    def _of_pixels(self, pixels: Sequence[NDArray[np.uint8]]) -> list[Caption]:
        columns = self._columns(np.stack(pixels))
        return list(
            map(Caption, *(columns[name].to_pylist() for name in ("caption", "score", "topics", "alternatives")))
        )


class BatchCaptioner:
    """For your own `Dataset.map_batches`. It reads the images in `column`, and takes Captioner's other arguments.

    It adds the columns `caption`, `score`, `topics`, `alternatives` and `error`. An unreadable image gets an `error`,
    an empty caption and a score of NaN; the others get an empty `error`.
    """

    def __init__(
        self,
        model: files.PathLike | Sequence[files.PathLike] = STARTER_MODEL,
        *,
        column: str = "image",
        **settings: Any,
    ) -> None:
        self._captioner, self._column = Captioner(model, **settings), column

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise InputError(f"The batch has no column {self._column}, but {', '.join(batch)}. Pass one as column=.")
        pixels, errors = [], []
        for image in batch[self._column]:
            try:
                # Hugging Face's datasets hold an image as its bytes or its path.
                pixels.append(
                    self._captioner._pixels(image["bytes"] or image["path"] if isinstance(image, dict) else image)
                )
                errors.append("")
            except InputError as error:
                errors.append(str(error))
        found = iter(self._captioner._of_pixels(pixels) if pixels else [])
        captions = [Caption("", float("nan"), [], []) if error else next(found) for error in errors]
        return {
            **batch,
            "caption": [each.text for each in captions],
            "score": np.array([each.score for each in captions], np.float32),
            "topics": [each.topics for each in captions],
            "alternatives": [each.alternatives for each in captions],
            "error": errors,
        }
