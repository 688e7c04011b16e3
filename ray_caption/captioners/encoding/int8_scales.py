"""Choosing how each channel of a layer's input is rounded to 8 bits.

A few channels are far larger than the rest, so one step for the whole tensor would blur the others. Each channel gets
its own step, and the weights take it back. But the more the steps differ, the coarser the rounded weights become.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SIGNED, _UNSIGNED = (-128, 127), (0, 255)
_LEVELS = 255

# Other images go past the calibration's range, and clipping costs far more than rounding.
_MARGIN = 1.2
_MIN_SPAN_QUANTILE = 0.9  # A channel that was quiet in the calibration is the likeliest to go past.
_DEVIATIONS_IN_A_SPAN = 12


class InputScale(NamedTuple):
    """A channel's value is `shift + step * code`. Each tensor has a number for each channel."""

    step: Tensor
    shift: Tensor
    mean_code: Tensor
    codes: tuple[int, int]
    """The least and the greatest."""


def convolution_scale(ranges: Tensor) -> InputScale:
    """Steps grow with the square root of a channel's peak. There is no shift, as padding must stay zero."""
    low, mean, high = ranges
    codes = _SIGNED if low.min() < 0 else _UNSIGNED
    peak = _not_tiny(torch.maximum(high, -low))
    step = (peak * peak.max()).sqrt() / codes[1]
    return InputScale(step, torch.zeros_like(step), mean / step, codes)


def linear_scale(ranges: Tensor, weights: Sequence[Tensor], largest_weight: int) -> InputScale:
    """Codes cover each channel's own range. GELU's output is hardly ever negative, and LayerNorm's is off centre."""
    low, mean, high = ranges
    span = _not_tiny(high - low)
    finest = _MARGIN * span.clamp_min(span.quantile(_MIN_SPAN_QUANTILE)) / _LEVELS
    step = torch.maximum(finest, _balanced_step(finest, span, torch.cat(list(weights)), largest_weight))

    # The spare codes go to each side in proportion to its tail, but not below where any channel went.
    bottom = (mean - (mean - low) / span * _LEVELS * step).clamp_min(low.min())
    # Codes that centre on zero keep the bias small, and so exact in bfloat16.
    codes = _UNSIGNED if ((mean - bottom) / step).mean() < _LEVELS / 4 else _SIGNED
    # A whole number of steps, so that zero stays exact. Most of GELU's output is near it.
    shift = ((bottom / step).round() - codes[0]) * step
    return InputScale(step, shift, (mean - shift) / step, codes)


def _balanced_step(finest: Tensor, span: Tensor, weight: Tensor, largest_weight: int) -> Tensor:
    """The step at which rounding a channel adds as much error to the outputs as rounding its weights does."""
    weight_steps = (weight * finest).abs().amax(dim=1) / largest_weight
    deviation = span / _DEVIATIONS_IN_A_SPAN
    return (weight_steps.norm() * deviation / _not_tiny(weight.norm(dim=0))).sqrt()


def _not_tiny(values: Tensor) -> Tensor:
    return values.clamp_min(values.max() * 1e-3 + 1e-12)
