"""The bytes of a column of text, for the few things that Arrow has no kernel for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_ODD = np.uint64(0x9E3779B97F4A7C15)
"""2**64 over the golden ratio. Multiplying by it spreads each bit over all the higher ones."""


def bytes_of(texts: pa.Array) -> NDArray[np.uint8]:
    """The cells of a `large_string` array end to end, without a copy."""
    offsets = offsets_of(texts)
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def offsets_of(texts: pa.Array) -> NDArray[np.int64]:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, 8 * texts.offset)


def text_hashes(column: pa.ChunkedArray) -> NDArray[np.uint64]:
    """For each cell, a number that depends on its text alone. It serves buckets and samples, and is never stored."""
    hashes = np.zeros(len(column), np.uint64)
    if not len(column):
        return hashes
    # All cells are read in step, eight bytes at a time. The padding lets the last read reach back, and not over.
    padding, nothing = (pa.scalar(text, pa.large_string()) for text in (" " * 7, ""))
    texts = column.cast(pa.large_string()).combine_chunks()
    texts = pc.binary_join_element_wise(nothing, texts, padding, null_handling="replace")
    data, offsets = np.append(bytes_of(texts), np.uint8(0)), offsets_of(texts)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1)
    rows, at, last = np.arange(len(texts)), offsets[:-1] + 7, offsets[1:] - 8
    state = _mixed(np.diff(offsets).astype(np.uint64))
    while len(rows):
        if (is_done := at >= last + 8).any():
            hashes[rows[is_done]] = state[is_done]
            rows, at, last, state = rows[~is_done], at[~is_done], last[~is_done], state[~is_done]
        state = _mixed(state ^ words[np.minimum(at, last)])
        at += 8
    return _mixed(hashes)


def _mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    numbers = (numbers ^ (numbers >> np.uint64(29))) * _ODD
    return numbers ^ (numbers >> np.uint64(32))
