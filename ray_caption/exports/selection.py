"""Which of an output's rows an export takes, and how it words their captions."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import confidence_column, model_column_names
from ray_caption.artifacts.corrections import CaptionTable
from ray_caption.artifacts.provenance import rows_with_notes
from ray_caption.batch.circuit_breaker import HANDFUL
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.text.tokens import sentence_case

KEYWORDS, KEYWORD_SCORES = "keywords", "keyword_scores"
DOUBTFUL = "_doubtful"
SURE_KEYWORD = 0.5
"""A tag has no room for a score, so only a keyword that is likely to be right becomes one."""
_MAX_LOST_SHARE = 0.25


@dataclass(frozen=True)
class Selection:
    """The filters of one export. A caption without a confidence passes `min_confidence`."""

    first_run: str = ""
    min_confidence: float | None = None
    search: str | None = None
    sentence_case: bool = False

    def __post_init__(self) -> None:
        if not 0 <= (self.min_confidence or 0) <= 1:
            raise InputError(f"`min_confidence` goes from 0 to 1, and {self.min_confidence} is outside that.")

    def rows(self, table: CaptionTable) -> Iterator[pa.Table]:
        """The rows that pass, a part at a time."""
        for part in self.marked_rows(table):
            yield part.filter(part["caption"].is_valid()) if self.min_confidence else part

    def marked_rows(self, table: CaptionTable, without: Collection[str] = ()) -> Iterator[pa.Table]:
        """Like `rows`, but a doubtful caption gives way to an error that says so. It need not read those `without`."""
        needed = ["run_id"] * bool(self.first_run) + ["alternatives"] * self.sentence_case
        parts = table.read([name for name in table.schema.names if name in needed or name not in without])
        for part, is_doubtful in self._judged(table, parts, self.min_confidence or 0):
            yield _without_doubtful(part, is_doubtful, self.min_confidence) if self.min_confidence else part

    def rows_to_deliver(self, table: CaptionTable, default_cut: float) -> Iterator[pa.Table]:
        """For formats that show a caption without its confidence. Doubtful ones are marked in the column DOUBTFUL."""
        cut, doubtful = default_cut if self.min_confidence is None else self.min_confidence, 0
        for part, is_doubtful in self._judged(table, rows_with_notes(table), cut):
            doubtful += pc.sum(is_doubtful, min_count=0).as_py()
            yield part.append_column(DOUBTFUL, is_doubtful)
        if doubtful:
            count = counted(doubtful, "doubtful caption")
            log.warning("left out %s, with a confidence below %g; `min_confidence=0` keeps them", count, cut)

    def _judged(
        self, table: CaptionTable, parts: Iterable[pa.Table], cut: float
    ) -> Iterator[tuple[pa.Table, pa.ChunkedArray]]:
        """Of the table's `parts`, the rows that pass the other filters, and whether each is below the cut."""
        confidence, has_confidence = confidence_column(table.schema), False
        corrected = pa.array(table.corrected_since(self.first_run), pa.string())
        for part in parts:
            if self.first_run:
                part = part.filter((pc.field("run_id") >= self.first_run) | pc.field("uri").isin(corrected))
            for word in (self.search or "").split():
                pattern = rf"(^|[^\pL\pN]){re.escape(word)}($|[^\pL\pN])" if word.isascii() else re.escape(word)
                part = part.filter(pc.match_substring_regex(part["caption"], pattern, ignore_case=True))
            has_confidence |= part[confidence].null_count < len(part)
            is_doubtful = pc.less(part[confidence], cut).fill_null(False)
            yield _in_sentence_case(part) if self.sentence_case else part, is_doubtful
        if self.min_confidence and not has_confidence:
            log.warning("none of these captions has a confidence, so `min_confidence` left none out")


def keyword_columns(schema: pa.Schema) -> list[str]:
    """The output's names for the model's keywords and their scores. Empty if its model gives no keywords."""
    names = model_column_names(schema)
    return [names[KEYWORDS], names[KEYWORD_SCORES]] if {KEYWORDS, KEYWORD_SCORES} <= names.keys() else []


def scored_keywords(part: pa.Table) -> list[list[tuple[str, float | None]]]:
    """Each row's keywords with their scores, best first. Those of a prompted model have no score."""
    columns = [part[name].to_pylist() for name in keyword_columns(part.schema)] or [[None] * len(part)] * 2
    return [list(zip_longest(words or [], scores or [])) for words, scores in zip(*columns, strict=True)]


def sure_keywords(part: pa.Table) -> pa.Array:
    """For each row, a list of those that are likely to be right, or have no score."""
    if not (names := keyword_columns(part.schema)):
        return pa.array([[]] * len(part), pa.list_(pa.string()))
    words, scores = (part[name].combine_chunks() for name in names)
    counts, scored = (pc.list_value_length(lists).fill_null(0).to_numpy() for lists in (words, scores))
    rows = np.repeat(np.arange(len(part)), counts)
    places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    own_scores = scores.flatten().take(pa.array((scored.cumsum() - scored)[rows] + places, mask=places >= scored[rows]))
    is_sure = pc.greater_equal(own_scores, SURE_KEYWORD).fill_null(True).to_numpy(zero_copy_only=False)
    offsets = np.searchsorted(rows[is_sure], np.arange(len(part) + 1))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), words.flatten().filter(is_sure))


def is_large_loss(lost: int, total: int) -> bool:
    """By the measure that `prune` has by default."""
    return lost > max(HANDFUL, _MAX_LOST_SHARE * total)


def _with(part: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return part.set_column(part.column_names.index(name), name, values)


def _without_doubtful(part: pa.Table, is_doubtful: pa.ChunkedArray, cut: float) -> pa.Table:
    replacements = {"caption": None, "error_kind": "doubtful", "error": f"Its confidence is below {cut}."}
    for name, text in replacements.items():
        part = _with(part, name, pc.if_else(is_doubtful, pa.scalar(text, pa.string()), part[name]))
    return part


def _in_sentence_case(part: pa.Table) -> pa.Table:
    captions = [text and sentence_case(text) for text in part["caption"].to_pylist()]
    others = [texts and list(map(sentence_case, texts)) for texts in part["alternatives"].to_pylist()]
    part = _with(part, "caption", pa.array(captions, pa.string()))
    return _with(part, "alternatives", pa.array(others, part["alternatives"].type))
