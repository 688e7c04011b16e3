"""Whole columns as the text of CSV or JSON, on Arrow's kernels. A cell comes out as Python's modules write it."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.storage.text_columns import bytes_of, offsets_of

_TEXT = pa.large_string()
_FORMULA_STARTS = "=+-@\t\r"
_SIGNED_NUMBER = r"^[+-][0-9]+([.,][0-9]+)?$"


def as_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which a list's own columns may hold."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_cells(values: pa.Array) -> pa.Array:
    if values.null_count == len(values):
        texts = pa.nulls(len(values), _TEXT)
    elif _is_text(values):
        texts = _json_strings(values.cast(_TEXT))
    elif pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64())
        texts = float_cells(pc.if_else(pc.is_finite(numbers), numbers, None))
    elif pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        texts = values.cast(_TEXT)
    elif pa.types.is_list(values.type):
        texts = side_by_side(["[", joined_items(values, json_cells, ", "), "]"])
    else:
        texts = _one_by_one(values, as_json)
    return texts.fill_null("null")


def _json_strings(texts: pa.Array) -> pa.Array:
    quoted = side_by_side(['"', texts, '"'])
    if _holds_any(texts, '"\\') or bytes_of(texts).min(initial=32) < 32:
        return _redone(quoted, pc.match_substring_regex(texts, r'["\\\x00-\x1f]'), texts, as_json)
    return quoted


def csv_cells(values: pa.Array, escape: bool) -> tuple[pa.Array, int]:
    """With `escape`, text that a spreadsheet would run gets a leading `'`. Also returns how many cells got one."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    formulas = 0
    if values.null_count == len(values):
        texts = pa.nulls(len(values), _TEXT)
    elif _is_text(values):
        texts, formulas = _without_formulas(values.cast(_TEXT)) if escape else (values.cast(_TEXT), 0)
    elif pa.types.is_floating(values.type):
        texts = float_cells(values)
    elif pa.types.is_integer(values.type):
        texts = values.cast(_TEXT)
    elif pa.types.is_nested(values.type):
        texts = pc.if_else(values.is_valid(), json_cells(values), None)
    else:
        texts = _one_by_one(values, lambda value: as_json(value) if isinstance(value, list | dict) else str(value))
        if escape and isinstance(values.drop_null()[0].as_py(), str):  # An extension type, such as JSON
            texts, formulas = _without_formulas(texts)
    if _holds_any(texts, ',"\r\n'):
        quoted = side_by_side(['"', pc.replace_substring(texts, '"', '""'), '"'])
        texts = pc.if_else(pc.match_substring_regex(texts, '[,"\r\n]'), quoted, texts)
    return texts, formulas


def _without_formulas(texts: pa.Array) -> tuple[pa.Array, int]:
    offsets = offsets_of(texts)
    first_bytes = bytes_of(texts)[offsets[:-1][np.diff(offsets) > 0] - offsets[0]]
    if not np.isin(first_bytes, list(_FORMULA_STARTS.encode())).any():
        return texts, 0
    may_run = pc.is_in(pc.utf8_slice_codeunits(texts, 0, 1), pa.array(_FORMULA_STARTS, _TEXT))
    is_formula = pc.and_not(may_run, pc.match_substring_regex(texts, _SIGNED_NUMBER))
    return pc.if_else(is_formula, side_by_side(["'", texts]), texts), is_formula.true_count


def float_cells(values: pa.Array) -> pa.Array:
    numbers = values.cast(pa.float64())
    size = np.abs(numbers.fill_null(0.5).to_numpy())
    texts = numbers.cast(_TEXT)
    # Arrow has the same digits as Python, but no `.0`, and its own way with exponents.
    is_plain = (size == 0) | ((size >= 1e-4) & (size < 1e9))
    is_whole = is_plain & (size == np.floor(size))
    if is_whole.any():
        texts = pc.if_else(is_whole, side_by_side([texts, ".0"]), texts)
    return _redone(texts, pa.array(~is_plain), numbers, repr)


def joined_items(lists: pa.Array, as_text: Callable[[pa.Array], pa.Array], separator: str) -> pa.Array:
    """Each list as one text. Keywords and their scores repeat, so each distinct item is written once."""
    items = lists.flatten()
    if _is_text(items) or pa.types.is_float64(items.type):
        distinct = items.dictionary_encode(null_encoding="encode")
        texts = as_text(distinct.dictionary).take(distinct.indices)
    else:
        texts = as_text(items)
    return pc.binary_join(with_items(lists, texts), pa.scalar(separator, texts.type))


def with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Lists of the same lengths, with `items` in place of what `flatten` gives."""
    offsets = np.concatenate([[0], pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=lists.is_null())


def side_by_side(pieces: Sequence[pa.Array | str], separator: str = "", nulls: str = "emit_null") -> pa.Array:
    """Null where any piece is. With "replace" for `nulls`, such a piece is empty."""
    arguments = (pa.scalar(piece, _TEXT) if isinstance(piece, str) else piece for piece in (*pieces, separator))
    return pc.binary_join_element_wise(*arguments, null_handling=nulls)


def _holds_any(texts: pa.Array, characters: str) -> bool:
    """Most columns need no quoting, and this tells so many times faster than a pattern."""
    data = bytes_of(texts).tobytes()
    return any(byte in data for byte in characters.encode())


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), _TEXT, pa.string_view())


def _one_by_one(values: pa.Array, as_text: Callable[[Any], str]) -> pa.Array:
    return pa.array([None if value is None else as_text(value) for value in values.to_pylist()], _TEXT)


def _redone(texts: pa.Array, chosen: pa.Array, values: pa.Array, as_text: Callable[[Any], str]) -> pa.Array:
    """The `texts`, with the chosen ones made anew from their `values`."""
    if not chosen.true_count:
        return texts
    return pc.replace_with_mask(texts, chosen.fill_null(False), _one_by_one(values.filter(chosen), as_text))
