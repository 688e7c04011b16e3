"""The page of `explain`, after Figure 6 of the simNet paper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ray_caption.captioners.predictors import Trace
from ray_caption.pages.rendering import Picture, data_url, render

_MAPS = {"input": "Input attention", "output": "Output attention"}
_DARKEST = 215


class Explained(NamedTuple):
    name: str
    picture: Picture
    trace: Trace


def explanation_page(model: str, photos: Sequence[Explained]) -> bytes:
    shown = [(photo, [_word(photo.trace, place) for place in range(len(photo.trace.words))]) for photo in photos]
    return render("explanation.html", model=model, photos=shown, kinds=photos[0].trace.weights)


def _word(trace: Trace, place: int) -> dict[str, Any]:
    weights = {kind: values[place] for kind, values in trace.weights.items()}
    is_semantic = "topic_input" in weights
    lists = {
        "topic_input": "Attributes, at the input",
        "topic": "Attributes, at the output" if is_semantic else "Topics",
    }
    if place == 0:
        weights.pop("topic_input", None)  # The first step reads the image in place of a word.
    return {
        "text": trace.words[place],
        "is_topic": trace.words[place] in trace.topics,
        "maps": [
            (title, _shade(weights[kind]), weights[kind].max()) for kind, title in _MAPS.items() if kind in weights
        ],
        "lists": [(title, _by_topic(trace.topics, weights[kind])) for kind, title in lists.items() if kind in weights],
        "gate": float(weights["gate"][0]) if "gate" in weights else None,
    }


def _by_topic(topics: Sequence[str], weights: NDArray[np.float32]) -> dict[str, float]:
    if len(weights) != len(topics):  # MAX and CON fuse all attributes into one.
        return {" + ".join(topics): 1.0}
    totals = dict.fromkeys(topics, 0.0)
    for topic, weight in zip(topics, weights.tolist(), strict=True):
        totals[topic] += weight
    return totals


def _shade(weights: NDArray[np.float32]) -> str:
    """A black veil with a pixel for each cell, clear where the weight is highest. The browser smooths it."""
    side = math.isqrt(len(weights))
    opacity = (_DARKEST * (1 - weights / weights.max())).astype(np.uint8).reshape(side, side)
    return data_url(Image.fromarray(np.dstack([np.zeros_like(opacity), opacity])), "png")
