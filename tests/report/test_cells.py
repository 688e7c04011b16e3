"""Tables are written a column at a time, and come out as Python's `csv` and `json` would write each row."""

import csv
import io
import json
import math
import re
from datetime import datetime

import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ray_caption.exports.tables import WRITERS, rounded_scores

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
TEXTS = st.text('a1.,=+-@ "\\\t\r\n\0\x7fé\u2028', max_size=4)
FLOATS = st.floats() | st.floats(-2, 2) | st.sampled_from([0.0, -0.0, 3.0, 1e-4, 1e-5, 1e9, 123456789.5, 1e16])
COLUMNS = {
    "text": (pa.string(), TEXTS),
    'a "large" one': (pa.large_string(), TEXTS),
    "category": (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    "whole": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "double": (pa.float64(), FLOATS),
    "single": (pa.float32(), st.floats(width=32)),
    "flag": (pa.bool_(), st.booleans()),
    "time": (pa.timestamp("us"), st.just(datetime(2026, 1, 2, 3, 4))),
    "bytes": (pa.binary(), st.binary(max_size=2)),
    "words": (pa.list_(pa.string()), st.lists(st.none() | TEXTS, max_size=3)),
    "grid": (
        pa.list_(pa.list_(pa.float64())),
        st.lists(st.none() | st.lists(st.none() | FLOATS, max_size=2), max_size=2),
    ),
    "record": (pa.struct({"x": pa.float64()}), st.fixed_dictionaries({"x": FLOATS})),
}
SCHEMA = pa.schema({name: kind for name, (kind, _) in COLUMNS.items()})
ROWS = st.lists(st.fixed_dictionaries({name: st.none() | cells for name, (_, cells) in COLUMNS.items()}), max_size=5)


def finite(value):
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value):
    return json.dumps(finite(value), ensure_ascii=False, default=str)


def as_cell(value):
    if isinstance(value, str) and re.match(r"[=+@\t\r-]", value) and not re.fullmatch(r"[+-]\d+([.,]\d+)?", value):
        return f"'{value}"
    return as_json(value) if isinstance(value, list | dict) else value


def written(format, table):
    file = io.BytesIO()
    assert WRITERS[format]([table.slice(0, 1), table.slice(1)], SCHEMA, file) == len(table)
    return file.getvalue().decode()


@SEEDED
@given(ROWS)
def test_csv_and_json_lines_are_those_of_pythons_own_modules(rows):
    table = pa.Table.from_pylist(rows, SCHEMA)
    csv.writer(text := io.StringIO()).writerows(
        [SCHEMA.names, *(map(as_cell, row.values()) for row in table.to_pylist())]
    )
    assert written("csv", table) == text.getvalue()
    assert written("jsonl", table) == "".join(as_json(row) + "\n" for row in table.to_pylist())


@SEEDED
@given(st.lists(st.none() | st.lists(st.floats(0, 1, width=32), max_size=3), max_size=4))
def test_scores_are_rounded_as_python_rounds_them(rows):
    scores = pa.chunked_array([[[0.0625]], rows], pa.list_(pa.float32()))
    assert rounded_scores(scores).to_pylist() == [row and [round(each, 3) for each in row] for row in [[0.0625], *rows]]
