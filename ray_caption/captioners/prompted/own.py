"""`python:MODULE:NAME`: the user's own captioner. docs/other-models.md describes its interface."""

import functools
import hashlib
import inspect
import io
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from ray_caption.batch.devices import ActorNeeds, DeviceConfig
from ray_caption.captioners.prompted.base import UNRECORDED, Answerer, PromptedCaptioner
from ray_caption.captioners.prompted.isolated import IsolatedAnswerer
from ray_caption.captioners.prompted.reply import Reply, ReplyReader
from ray_caption.captioners.spec import Caption
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.sources.urls import safe_message
from ray_caption.storage.tables import ErrorKind

# By name, since requests, httpx, openai and torch each have classes of their own for these.
_OUT_OF_MEMORY = re.compile("MemoryError")
_OUTAGE = re.compile("Connect|Timeout|RateLimit|NetworkError|ServiceUnavailable|InternalServerError|ChunkedEncoding")


@dataclass(frozen=True)
class OwnCaptioner(PromptedCaptioner):
    """The module is imported in the driver and in each actor. It is never pickled, and never stored."""

    working_directory: str = field(default_factory=os.getcwd)

    @classmethod
    def find_revision(cls, name: str, pinned: str | None) -> str | None:
        """Its `version`, else a hash of its code."""
        captioner = _import(name, os.getcwd())
        version = getattr(captioner, "version", None)
        if version is not None:
            return str(version)
        if pinned == UNRECORDED:
            return None
        return _code_hash([sys.modules.get(name.split(":")[1]), inspect.getmodule(captioner)])

    @property
    def needs(self) -> ActorNeeds:
        uses_gpu = getattr(_import(self.recipe.name, self.working_directory), "uses_gpu", True)
        return ActorNeeds(uses_gpu=bool(uses_gpu), cpu_batch=16, gpu_batch=32)

    def answerer(self, device: DeviceConfig) -> Answerer:
        if device.after_crash:
            return IsolatedAnswerer(
                self.recipe.name, functools.partial(self.answerer, replace(device, after_crash=False))
            )
        make = _import(self.recipe.name, self.working_directory)
        try:
            answer = functools.partial(_answer, make(device.device), self.recipe.name)
        except Exception as error:  # It is the user's code.
            raise InputError(f"{self.recipe.name}({device.device!r}) failed with {_describe(error)}") from error
        if not self.recipe.reply_schema:
            return answer
        read = ReplyReader(self.recipe)
        return lambda jpegs, prompts: [
            read(each.caption.text) if each.caption else each for each in answer(jpegs, prompts)
        ]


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


def _code_hash(modules: list[ModuleType | None]) -> str | None:
    """Of these modules, and of those beside them that they use. None for code without a file, as in a notebook."""
    folders = {path.parent for path in map(_source_file, modules) if path}
    found: set[Path] = set()
    while modules:
        module = modules.pop()
        path = _source_file(module)
        if path and path.parent in folders and path not in found:
            found.add(path)
            named = [each for each in vars(module).values() if inspect.ismodule(each) or callable(each)]
            modules += map(inspect.getmodule, named)
    code = b"".join(sorted(path.read_bytes() for path in found))
    return f"code-{hashlib.sha256(code).hexdigest()[:16]}" if found else None


def _source_file(module: ModuleType | None) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path if path.is_file() else None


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
        return Reply(None, f"The captioner failed with {_describe(result)}", _kind_of(result))
    caption = Caption(result) if isinstance(result, str) else result
    if not isinstance(caption, Caption):
        raise InputError(f"{name} returned {type(result).__name__}, and not a str, a Caption or an exception.")
    return Reply(caption) if caption.text.strip() else Reply(None, "The caption was empty.", ErrorKind.NO_CAPTION)


def _kind_of(error: Exception) -> ErrorKind:
    """Only a fault that may be the photo's own gives a lasting row."""
    causes = [error, error.__cause__, getattr(error, "reason", None)]
    names = " ".join(base.__name__ for cause in causes for base in type(cause).__mro__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if _OUTAGE.search(names) or (isinstance(status, int) and (status in (401, 402, 408, 429) or status > 500)):
        return ErrorKind.UNREACHABLE
    return ErrorKind.OUT_OF_MEMORY if _OUT_OF_MEMORY.search(names) else ErrorKind.REFUSED


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {safe_message(str(error))}"
