"""From judgements of a uniform sample to error rates, and to the cut that gives a wanted one."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, TypedDict

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_BANDS = [(0.0, 0.2), (0.2, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 1.0)]
_CUTS = [step / 20 for step in range(20)]
_FEWEST_FOR_A_CUT = 10


class Share(TypedDict):
    """`count` of the `judged`, and the 95% interval for that share among all `captions`."""

    captions: int
    judged: int
    count: int
    share: float | None
    low: float
    high: float


def share(count: int, judged: int, captions: int) -> Share:
    """Wilson's interval, which holds for few judgements and for none wrong.

    It is cut to what the unjudged captions could still make of the share, so it closes once all are judged.
    """
    if not judged:
        return Share(captions=captions, judged=0, count=0, share=None, low=0.0, high=1.0)
    found = count / judged
    spread = _Z**2 / judged
    half = math.sqrt(spread * found * (1 - found) + spread**2 / 4)
    low, high = ((found + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
    low, high = max(low, count / captions), min(high, (count + captions - judged) / captions)
    return Share(captions=captions, judged=judged, count=count, share=found, low=low, high=high)


def error_rates(everyone: np.ndarray, judged: np.ndarray, is_wrong: np.ndarray, wanted: float) -> dict[str, Any]:
    """`everyone` and `judged` are confidences, with NaN for none. As in an export, such a caption passes every cut.

    `cut` is the lowest whose rate in the sample is within `wanted`, and `sure_cut` the lowest whose whole interval is.
    """

    def among(is_in: Callable[[np.ndarray], np.ndarray]) -> Share:
        return share(int(is_wrong[is_in(judged)].sum()), int(is_in(judged).sum()), int(is_in(everyone).sum()))

    def band(low: float, high: float) -> dict[str, Any]:
        return {"from": low, "to": high, **among(lambda each: (each >= low) & ((each < high) | (high == 1)))}

    def above(cut: float) -> dict[str, Any]:
        return {"min_confidence": cut, **among(lambda each: ~(each < cut))}

    everyone, judged = everyone.astype(np.float64), judged.astype(np.float64)
    cuts = [each for each in map(above, _CUTS) if each["judged"] >= _FEWEST_FOR_A_CUT]
    return {
        "overall": share(int(is_wrong.sum()), len(judged), len(everyone)),
        "by_confidence": [each for each in (band(*edges) for edges in _BANDS) if each["captions"]],
        "wanted": wanted,
        "cut": next((each for each in cuts if each["share"] <= wanted), None),
        "sure_cut": next((each for each in cuts if each["high"] <= wanted), None),
    }
