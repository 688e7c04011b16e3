"""Whether two thumbnails show the very same picture.

Embeddings cannot tell: two shots of one product are nearer than a photo and its recompressed copy. So one thumbnail is
laid over the other, and their fine detail and their colours must agree.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_caption.retrieval.neighbours import unit
from ray_caption.retrieval.vectors import Floats

SIDE, _COARSE, _TINY = 96, 24, 16
THUMBNAIL = np.dtype(
    [("grey", "u1", (SIDE, SIDE)), ("coarse", "u1", (_COARSE, _COARSE)), ("colour", "i1", (2, _COARSE, _COARSE))]
)
"""A photo, squashed to a square. `colour` has its Cb and Cr."""
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168, -0.33, 0.498], [0.498, -0.417, -0.081]], np.float32)

# A window is a start and an end along one axis, in 200ths of the side.
Window = tuple[int, int]
_WHOLE = 200
_CUTS = (0, 8, 16, 24, 32)
_WINDOWS = tuple((start, _WHOLE - end) for start, end in itertools.product(_CUTS, _CUTS))
_REFINEMENTS = ((SIDE // 3, 4), (SIDE // 2, 2), (SIDE, 1))
"""The thumbnail's side and the step for each round of moving the window's edges."""
_LEAST_COARSE, _LEAST_DETAIL, _MOST_COLOUR_CHANGE = 0.6, 0.65, 0.5
_FLAT, _MOST_CONTRAST_CHANGE, _MOST_GREY_CHANGE = 1.0, 1.75, 8.0


def thumbnails(pixels: NDArray[np.uint8]) -> NDArray[np.void]:
    """From RGB squares of SIDE pixels."""
    planes, shrink = np.moveaxis(pixels @ _TO_YCBCR.T, 3, 1), _resampling(SIDE, _COARSE, (0, _WHOLE))
    small, made = np.rint(shrink @ np.ascontiguousarray(planes) @ shrink.T), np.empty(len(pixels), THUMBNAIL)
    made["grey"], made["coarse"], made["colour"] = np.rint(planes[:, 0]), small[:, 0], small[:, 1:]
    return made


def layouts(some: NDArray[np.void]) -> Floats:
    """Unit vectors of where it is light and dark. They stand in for embeddings, and a mirror image has the same."""
    waves = np.cos(np.pi / _COARSE * np.outer(np.arange(7), np.arange(_COARSE) + 0.5)).astype(np.float32)
    spectra = waves @ some["coarse"].astype(np.float32) @ waves.T
    spectra[:, :, 1::2] = abs(spectra[:, :, 1::2])
    spectra[:, 0, 0] = 100  # In place of the brightness. It makes blank photos each other's neighbours.
    return unit((np.sign(spectra) * np.sqrt(abs(spectra))).reshape(len(some), -1))


class Agreement(NamedTuple):
    detail: float
    """The correlation of the two pictures' edges and textures."""
    same_colours: bool


def are_copies(one: np.void, other: np.void) -> bool:
    found = agreement(one, other)
    return found.detail >= _LEAST_DETAIL and found.same_colours


def agreement(one: np.void, other: np.void) -> Agreement:
    """Either may be a crop or a mirror image of the other."""
    if min(one["coarse"].std(), other["coarse"].std()) < _FLAT:  # There is no detail to compare.
        changes = [abs(one[plane].astype(np.int16) - other[plane]).max() for plane in ("grey", "colour")]
        return Agreement(float(max(changes) <= 3), True)
    ways = [(one, other, 1), (other, one, 1), (one, other, -1), (other, one, -1)]
    fits = [
        _best_window(whole["coarse"], crop["coarse"][:, ::flip], _TINY, _WINDOWS, _WINDOWS)
        for whole, crop, flip in ways
    ]
    (detail, rows, columns), (whole, crop, flip) = max(zip(fits, ways, strict=True), key=lambda each: each[0][0])
    if detail < _LEAST_COARSE:
        return Agreement(0, False)
    for side, step in _REFINEMENTS:
        nearby = _around(rows, step), _around(columns, step)
        detail, rows, columns = _best_window(whole["grey"], crop["grey"][:, ::flip], side, *nearby)
    down, across = _inner(_COARSE, _TINY, rows), _inner(_COARSE, _TINY, columns)
    shrink = _inner(_COARSE, _TINY, (0, _WHOLE))
    laid_over = down @ _planes(whole) @ across.T, shrink @ _planes(crop)[:, :, ::flip] @ shrink.T
    return Agreement(detail, _have_same_colours(*laid_over))


def _planes(thumbnail: np.void) -> Floats:
    return np.concatenate([thumbnail["coarse"][None], thumbnail["colour"]], dtype=np.float32)


def _have_same_colours(one: Floats, other: Floats) -> bool:
    """As far as an edit leaves them. A product in another colour is not a copy, and a grey print is."""
    low, high = sorted([one[0].std(), other[0].std()])
    if high > _MOST_CONTRAST_CHANGE * low:
        return False
    if min(abs(each[1:]).max() for each in (one, other)) < 3:
        return bool(np.quantile(abs(one[0] - other[0]), 0.9) < _MOST_GREY_CHANGE)
    change = np.linalg.norm(one[1:] - other[1:], axis=0)
    strength = np.maximum(np.linalg.norm(one[1:], axis=0), np.linalg.norm(other[1:], axis=0))
    return bool(np.mean(change > 6 + _MOST_COLOUR_CHANGE * strength) < 0.03)


def _around(window: Window, step: int) -> tuple[Window, ...]:
    moves = itertools.product((0, -step, step), repeat=2)
    return tuple((window[0] + start, window[1] + end) for start, end in moves)


def _best_window(
    whole: NDArray[np.uint8], crop: NDArray[np.uint8], side: int, rows: tuple[Window, ...], columns: tuple[Window, ...]
) -> tuple[float, Window, Window]:
    """The window of `whole` whose detail correlates best with that of `crop`, when both have `side` pixels.

    Cutting out a window is a matrix product on each side, so all the windows are scored in a few products.
    """
    size, plain = len(whole), _inner(len(whole), side, (0, _WHOLE))
    source, target = _detail(whole, side), plain @ _detail(crop, side) @ plain.T
    (down, _), (across, across_squared) = _resamplings(size, side, rows), _resamplings(size, side, columns)
    strips = down @ source
    products = strips.reshape(len(rows), -1) @ (target @ across).reshape(len(columns), -1).T
    energies = (strips.mT @ strips).reshape(len(rows), -1) @ across_squared.T
    correlations = products / (np.sqrt(np.maximum(energies, 0) * np.square(target).sum()) + 1e-3)
    row, column = divmod(int(correlations.argmax()), len(columns))
    return float(correlations[row, column]), rows[row], columns[column]


def _detail(grey: NDArray[np.uint8], side: int) -> Floats:
    """The picture less a blur of it. Strong edges are damped, so that an outline or a watermark does not decide."""
    blur, picture = _blur(len(grey), 1.5 * len(grey) / side), grey.astype(np.float32)
    if side < SIDE:
        return np.tanh((picture - blur @ picture @ blur.T) / 12)
    # Taken along each axis in turn, it has no straight rules or rows of text, in which all pages of a kind agree.
    picture -= blur @ picture
    return np.tanh((picture - picture @ blur.T) / 12)


@functools.cache
def _blur(size: int, spread: float) -> Floats:
    distances = np.subtract.outer(np.arange(size), np.arange(size)) / spread
    weights = np.exp(-(distances**2) / 2) * (abs(distances) < 4)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@functools.lru_cache(maxsize=64)
def _resamplings(size: int, side: int, windows: tuple[Window, ...]) -> tuple[Floats, Floats]:
    matrices = np.stack([_inner(size, side, window) for window in windows])
    return matrices, (matrices.mT @ matrices).reshape(len(windows), -1)


def _inner(size: int, side: int, window: Window) -> Floats:
    """Without the window's margins, into which a frame around it would bleed."""
    margin = 2 + side // 32
    return _resampling(size, side, window)[margin:-margin]


@functools.lru_cache(maxsize=2048)
def _resampling(size: int, side: int, window: Window) -> Floats:
    """The matrix that turns a window of `size` pixels into `side` pixels, by linear interpolation."""
    start, end = (edge * size / _WHOLE for edge in window)
    centres = np.clip(start + (np.arange(side) + 0.5) * (end - start) / side - 0.5, 0, size - 1)
    weights = np.maximum(0, 1 - abs(np.subtract.outer(centres, np.arange(size))) / max(1, (end - start) / side))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
