"""Captioning in the caller's own process, without Ray."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
from PIL import Image

from ray_caption.artifacts.caption_output import CONFIDENCE, free_name
from ray_caption.captioners.loaded_model import ImageLike, LoadedModel
from ray_caption.captioners.spec import Caption, row_from_caption
from ray_caption.config.parsing import lists_settings
from ray_caption.config.settings import CaptionerSettings
from ray_caption.errors import InputError
from ray_caption.storage import files

_BATCH, _SERVES_SINGLES = 32, True


class ImageError(InputError):
    """Some images could not be captioned. The others' captions are not lost."""

    def __init__(self, message: str, captions: Sequence[Caption | None] = ()) -> None:
        super().__init__(message)
        self.captions = list(captions)


@lists_settings(CaptionerSettings)
class Captioner:
    """A model, or an ensemble, loaded once in this process. Use one in each thread.

    Args:
        model: A model folder or a bundled name, or a list of them for an ensemble. Or hf:NAME, openai:NAME or
            python:MODULE:NAME. The default is the starter, as for `caption`.
        device: "cpu", "cuda", or one GPU such as "cuda:1". The default is the GPU, if there is one.
        precision: "auto", "float32", "bfloat16", "float16" on a GPU, or "int8" on a CPU.

    Raises:
        InputError: The model cannot be loaded, or a setting is wrong.
    """

    def __init__(
        self,
        model: files.PathLike | Sequence[files.PathLike] | None = None,
        *,
        device: str | None = None,
        precision: str = "auto",
        **settings: Any,
    ) -> None:
        self._loaded = LoadedModel(model, None, _SERVES_SINGLES, device=device, precision=precision, **settings)

    @overload
    def caption(self, images: ImageLike) -> Caption: ...  # type: ignore[overload-overlap]
    @overload
    def caption(self, images: Sequence[ImageLike]) -> list[Caption]: ...
    def caption(self, images: ImageLike | Sequence[ImageLike]) -> Caption | list[Caption]:
        """Caption one image, or several in batches.

        Args:
            images: A path, an output's `uri`, a file's bytes, a PIL image or an array; or a sequence of those.

        Returns:
            A Caption for one image, or a list of them for a sequence.

        Raises:
            InputError: An image cannot be read. The error's `captions` has the results, with None for each such image.
        """
        if isinstance(images, str | os.PathLike | bytes | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim in (2, 3)
        ):
            return self.caption([images])[0]
        listed: list[Any] = list(images)
        batches = (listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH))
        results = [result for batch in batches for result in self._loaded.caption(batch, {})]
        errors = [result for result in results if isinstance(result, InputError)]
        if errors:
            raise ImageError(str(errors[0]), [each if isinstance(each, Caption) else None for each in results])
        return [result for result in results if isinstance(result, Caption)]


class BatchCaptioner:
    """A captioner for your own `Dataset.map_batches`.

    It adds the columns `caption`, `score`, `topics`, `alternatives`, `confidence` and `error`, and any others that the
    model gives. An unreadable image gets an `error`, empty texts and lists, and NaN for its score and confidence. The
    others get an empty `error`.

    Args:
        model: As for Captioner, whose other arguments it takes too. A prompt's `{column}` is one of the batch's.
        column: The batch's column of images: paths, bytes, arrays, or Hugging Face's dictionaries.

    Raises:
        InputError: The model cannot be loaded, a setting is wrong, or a batch lacks the column.
    """

    def __init__(
        self,
        model: files.PathLike | Sequence[files.PathLike] | None = None,
        *,
        column: str = "image",
        **settings: Any,
    ) -> None:
        self._loaded, self._column = LoadedModel(model, **settings), column

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise InputError(f"The batch has no column {self._column}, but {', '.join(batch)}. Pass one as column=.")
        # Hugging Face's datasets hold an image as its bytes or its path.
        images = [each["bytes"] or each["path"] if isinstance(each, dict) else each for each in batch[self._column]]
        results = self._loaded.caption(images, batch)
        captions = [each if isinstance(each, Caption) else Caption("") for each in results]
        errors = ["" if isinstance(each, Caption) else str(each) for each in results]
        added: dict[str, Any] = {
            "caption": [each.text for each in captions],
            "score": np.array([each.score for each in captions], np.float32),
            "topics": [each.topics for each in captions],
            "alternatives": [each.alternatives for each in captions],
            "error": errors,
        }
        rows = list(map(row_from_caption, captions))
        for column in (CONFIDENCE, *self._loaded.spec.columns):
            values = [row.get(column.name) for row in rows]
            added[free_name(column.name, [*batch, *added])] = _batch_column(values, column.type)
        return {**batch, **added}


def _batch_column(values: list[Any], kind: pa.DataType) -> Any:
    """Ray infers a column's type from each batch, so a missing value is NaN or empty where the type has such."""
    if pa.types.is_floating(kind):
        return pa.array(values, kind).to_numpy(zero_copy_only=False, writable=True)
    if pa.types.is_list(kind):
        return [value or [] for value in values]
    if pa.types.is_string(kind):
        return [value or "" for value in values]
    return values
