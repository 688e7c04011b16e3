"""Train image captioners and caption stored images at scale, on Ray.

Each command of `ray-caption` is a function here. Their keyword settings are those of the job file's sections.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ray_caption.errors import InputError, RayCaptionError, TemporaryError

if TYPE_CHECKING:
    from ray_caption.captioners.api import BatchCaptioner, Captioner
    from ray_caption.captioners.spec import Caption
    from ray_caption.stages.analyse import analyse
    from ray_caption.stages.caption import caption
    from ray_caption.stages.check import check
    from ray_caption.stages.correct import correct
    from ray_caption.stages.duplicates import duplicates
    from ray_caption.stages.estimate import estimate
    from ray_caption.stages.evaluate import evaluate
    from ray_caption.stages.explain import explain
    from ray_caption.stages.export import export
    from ray_caption.stages.extract import extract
    from ray_caption.stages.prepare import prepare
    from ray_caption.stages.review import review
    from ray_caption.stages.run import run
    from ray_caption.stages.search import search
    from ray_caption.stages.status import status
    from ray_caption.stages.submit import submit
    from ray_caption.stages.topics import topics
    from ray_caption.stages.train import train
    from ray_caption.stages.tune import tune

__all__ = [
    "BatchCaptioner",
    "Caption",
    "Captioner",
    "InputError",
    "RayCaptionError",
    "TemporaryError",
    "analyse",
    "caption",
    "check",
    "correct",
    "duplicates",
    "estimate",
    "evaluate",
    "explain",
    "export",
    "extract",
    "prepare",
    "review",
    "run",
    "search",
    "status",
    "submit",
    "topics",
    "train",
    "tune",
]


# Each name is imported on first use, because some of these modules import torch and Ray.
_MODULES = {
    "BatchCaptioner": "captioners.api",
    "Caption": "captioners.spec",
    "Captioner": "captioners.api",
    "analyse": "stages.analyse",
    "caption": "stages.caption",
    "check": "stages.check",
    "correct": "stages.correct",
    "duplicates": "stages.duplicates",
    "estimate": "stages.estimate",
    "evaluate": "stages.evaluate",
    "explain": "stages.explain",
    "export": "stages.export",
    "extract": "stages.extract",
    "prepare": "stages.prepare",
    "review": "stages.review",
    "run": "stages.run",
    "search": "stages.search",
    "status": "stages.status",
    "submit": "stages.submit",
    "topics": "stages.topics",
    "train": "stages.train",
    "tune": "stages.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
