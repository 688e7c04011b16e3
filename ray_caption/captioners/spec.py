"""What `caption` needs from any captioner, and what a captioner says of one image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import pyarrow as pa

from ray_caption.batch.predictor import PredictorSpec


class CaptionerSpec(PredictorSpec, Protocol):
    """A captioner as the driver sees it.

    Its predictor returns the columns `caption`, `score`, `topics`, `alternatives` and `confidence`, which are
    null where it cannot tell, and those that it declares in `columns`.
    """

    @property
    def columns(self) -> Sequence[pa.Field]:
        """The further columns that its predictor returns. Outputs, exports and the captioner classes follow this."""
        return []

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
        keywords: Names of what the image shows, best first. Empty if the model's backbone has no text encoder.
        keyword_scores: The probability that each keyword is right.
        extra: The values of any other columns that the model gives, by name.
    """

    text: str
    score: float = math.nan
    topics: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)
    confidence: float | None = None
    keywords: list[str] = field(default_factory=list)
    keyword_scores: list[float] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)


_SAME_NAME_AS_COLUMN = [each.name for each in fields(Caption) if each.name not in ("text", "score", "extra")]


def caption_from_row(row: Mapping[str, Any], declared: Sequence[pa.Field]) -> Caption:
    """A column fills the field of its name. A declared one that has no such field goes to `extra`."""
    return Caption(
        text=row["caption"],
        score=math.nan if row["score"] is None else row["score"],
        extra={column.name: row[column.name] for column in declared if column.name not in _SAME_NAME_AS_COLUMN},
        **{name: row[name] for name in _SAME_NAME_AS_COLUMN if row.get(name) is not None},
    )


def row_from_caption(caption: Caption) -> dict[str, Any]:
    return {
        **caption.extra,
        "caption": caption.text,
        "score": None if math.isnan(caption.score) else caption.score,
        **{name: getattr(caption, name) for name in _SAME_NAME_AS_COLUMN},
    }
