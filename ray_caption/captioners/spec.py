"""What `caption` needs from any captioner, and what a captioner says of one image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ray_caption.batch.predictor import PredictorSpec


class CaptionerSpec(PredictorSpec, Protocol):
    """A captioner as the driver sees it.

    Its predictor returns the columns `caption`, `score`, `topics`, `alternatives` and `confidence`. Those that it
    cannot tell are null.
    """

    @property
    def id(self) -> str:
        """Names its weights, and its prompt if it has one, in each row's `model_id`. It never holds a secret."""

    def check_input(self, columns: Sequence[str], uris: Iterable[str]) -> None:
        """Raise InputError if it needs something that the input lacks. `columns` are those of the input's lists."""


@dataclass(frozen=True)
class Caption:
    """What a model says of one image.

    Attributes:
        text: The caption.
        score: The mean log-probability of its words. NaN if the model does not tell.
        topics: The topic words that the decoder was given, likeliest first.
        alternatives: Further captions, if the setting `alternatives` asked for any.
        confidence: From 0 to 1, how likely the caption is to fit the image. Below 0.5 it is doubtful.
            None if the model has no estimate.
    """

    text: str
    score: float = math.nan
    topics: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)
    confidence: float | None = None
