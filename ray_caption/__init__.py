"""Train image captioners and caption stored images at scale, on Ray.

Each command of `ray-caption` is a function here. Their keyword settings are those of the job file's sections.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ray_caption.errors import InputError, RayCaptionError, TemporaryError

if TYPE_CHECKING:
    from ray_caption.stages.analyse import analyse
    from ray_caption.stages.caption import caption
    from ray_caption.stages.captioner import BatchCaptioner, Captioner
    from ray_caption.stages.evaluate import evaluate
    from ray_caption.stages.explain import explain
    from ray_caption.stages.export import export
    from ray_caption.stages.extract import extract
    from ray_caption.stages.loaded_model import Caption
    from ray_caption.stages.prepare import prepare
    from ray_caption.stages.run import run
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
    "evaluate",
    "explain",
    "export",
    "extract",
    "prepare",
    "run",
    "status",
    "submit",
    "topics",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    # Stages load on first use, because some of them import torch and Ray.
    if name in __all__:
        module = name if name.islower() else "captioner"
        return getattr(importlib.import_module(f"{__name__}.stages.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
