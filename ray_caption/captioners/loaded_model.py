"""A captioner in this process, which the captioner classes and `explain` build on."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image

from ray_caption.artifacts.model_folder import STARTER_MODEL
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.choice import check_settings_apply, choose_models, choose_own_names
from ray_caption.captioners.spec import Caption, caption_from_row
from ray_caption.captioners.trained import check_decoding
from ray_caption.config.parsing import parse
from ray_caption.config.settings import BatchSettings, CaptionerSettings, CaptionSettings
from ray_caption.errors import InputError
from ray_caption.images.decoding import convert
from ray_caption.images.decoding_process import decoding_process
from ray_caption.images.loading import as_batch
from ray_caption.sources.reading import read_image
from ray_caption.storage import files

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8]


class LoadedModel:
    """A captioner built on this machine, with the means to decode images for it."""

    def __init__(
        self,
        model: files.PathLike | Sequence[files.PathLike] | None,
        topics: files.PathLike | None = None,
        serves_singles: bool = False,
        /,
        *,
        device: str | None = None,
        precision: str = "auto",
        **given: Any,
    ) -> None:
        if of_jobs := given.keys() & CaptionSettings.model_fields.keys() - CaptionerSettings.model_fields.keys():
            raise InputError(f"`{min(of_jobs)}` is only for a job that writes an output. Use `ray_caption.caption`.")
        own = parse(CaptionerSettings, given).given()
        settings = parse(CaptionSettings, {**own, "model": model, "topics": topics, "precision": precision})
        check_decoding(settings)
        gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
        if device not in (None, *devices):
            raise InputError(f"There is no device {device} here. Use {' or '.join(devices)}.")
        self.names = settings.model or [STARTER_MODEL]
        table = settings.topics and files.resolve(settings.topics)
        chosen = choose_models(self.names, settings, table)
        check_settings_apply(settings, [chosen])
        self.spec = chosen.captioner(settings, precision, table, own_names=choose_own_names(settings))
        self._is_prompted = bool(chosen.prompted)
        device = device or devices[0 if self.spec.needs.uses_gpu else -1]
        precision = self.spec.precision_on(torch.device(device).type)
        config = DeviceConfig(device, precision, torch.get_num_threads(), serves_singles=serves_singles)
        self.predictor = self.spec.build(config)
        self._options = self.spec.inputs.decode_options(BatchSettings().max_pixels)

    def caption(self, images: Sequence[Any], columns: Mapping[str, Sequence[Any]]) -> list[Caption | InputError]:
        """A result for each image. One that fails does not cost the others theirs.

        `columns` has a value for each image, for the `{column}` of a prompt.
        """
        results: dict[int, Caption | InputError] = {}
        decoded = {}
        for place, image in enumerate(images):
            try:
                decoded[place] = self._decode(image)
            except InputError as error:
                results[place] = error
        texts: list[str] = []
        if self._is_prompted:
            self.spec.check_input(list(columns), [])
            texts = self.spec.texts([{name: columns[name][place] for name in columns} for place in decoded])
        batch = as_batch(list(decoded.values()), self._options)
        rows = pa.table(self.predictor(batch, texts)).to_pylist() if decoded else []
        for place, row in zip(decoded, rows, strict=True):
            results[place] = InputError(row["error"]) if row["error"] else caption_from_row(row, self.spec.columns)
        return [results[place] for place in range(len(images))]

    def _decode(self, image: ImageLike) -> bytes:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "The image"
        try:
            return self._convert(read_image(name) if isinstance(image, str | os.PathLike) else image)
        except ConnectionError:
            raise
        except Exception as error:  # Decoders raise anything.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise InputError(f"{name} cannot be read: {cause}.") from None

    def _convert(self, image: object) -> bytes:
        if isinstance(image, bytes):
            return decoding_process(self._options, BatchSettings().decode_seconds).decode(image)
        if isinstance(image, np.ndarray):
            return convert(Image.fromarray(image), self._options)
        if isinstance(image, Image.Image):
            return convert(image.copy(), self._options)
        raise TypeError(f"it is {type(image).__name__}, not a path, bytes, a PIL image or an array")
