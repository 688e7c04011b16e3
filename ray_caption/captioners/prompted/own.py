"""`python:MODULE:NAME`: the user's own captioner. docs/other-models.md describes its interface."""

import functools
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.captioners.prompted.base import Answerer, PromptedCaptioner, Reply
from ray_caption.captioners.spec import Caption
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.storage.tables import ErrorKind


@dataclass(frozen=True)
class OwnCaptioner(PromptedCaptioner):
    """The module is imported in the driver and in each actor. It is never pickled, and never stored."""

    working_directory: str = field(default_factory=os.getcwd)

    @classmethod
    def find_revision(cls, name: str, pinned: str | None) -> str | None:
        version = getattr(_import(name, os.getcwd()), "version", None)
        return None if version is None else str(version)

    @property
    def needs(self) -> ActorNeeds:
        uses_gpu = getattr(_import(self.recipe.name, self.working_directory), "uses_gpu", True)
        return ActorNeeds(uses_gpu=bool(uses_gpu), cpu_batch=16, gpu_batch=32)

    def answerer(self, device: DeviceConfig) -> Answerer:
        make = _import(self.recipe.name, self.working_directory)
        try:
            return functools.partial(_answer, make(device.device), self.recipe.name)
        except Exception as error:  # It is the user's code.
            raise InputError(f"{self.recipe.name}({device.device!r}) failed with {_describe(error)}") from error


def _import(name: str, folder: str) -> Any:
    target = name.removeprefix("python:")
    if target.count(":") != 1:
        raise InputError(f"{name} must name a module and a class in it, as python:my_models:Captioner does.")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise InputError(
            f"{name} cannot be imported ({_describe(error)}). "
            "Install the module on every node, or run from its folder on a shared mount."
        ) from error


def _answer(captioner: Callable[..., Any], name: str, jpegs: Sequence[bytes], prompts: Sequence[str]) -> list[Reply]:
    """When a batch raises, each of its images is tried alone, so that one image costs only its own row."""
    try:
        results = captioner([Image.open(io.BytesIO(jpeg)) for jpeg in jpegs], list(prompts))
    except RayCaptionError:
        raise
    except Exception as error:
        if len(jpegs) == 1:
            return [_reply(error, name)]
        return [_answer(captioner, name, [jpeg], [prompt])[0] for jpeg, prompt in zip(jpegs, prompts, strict=True)]
    if not isinstance(results, list | tuple) or len(results) != len(jpegs):
        raise InputError(f"{name} must return a list with one result for each image.")
    return [_reply(result, name) for result in results]


def _reply(result: object, name: str) -> Reply:
    if isinstance(result, Exception):
        is_passing = isinstance(result, ConnectionError | TimeoutError)
        kind = ErrorKind.UNREACHABLE if is_passing else ErrorKind.REFUSED
        return Reply(None, f"The captioner failed with {_describe(result)}", kind)
    caption = Caption(result) if isinstance(result, str) else result
    if not isinstance(caption, Caption):
        raise InputError(f"{name} returned {type(result).__name__}, and not a str, a Caption or an exception.")
    return Reply(caption) if caption.text.strip() else Reply(None, "The caption was empty.", ErrorKind.NO_CAPTION)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
