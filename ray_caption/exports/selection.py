"""Which of an output's rows an export takes, and how it words their captions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.errors import InputError
from ray_caption.progress import log
from ray_caption.storage.tables import PartTable
from ray_caption.text.tokens import sentence_case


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

    def rows(self, table: PartTable) -> Iterator[pa.Table]:
        """The rows that pass, a part at a time."""
        for part in self.marked_rows(table):
            yield part.filter(part["caption"].is_valid()) if self.min_confidence else part

    def marked_rows(self, table: PartTable) -> Iterator[pa.Table]:
        """Like `rows`, but a doubtful caption gives way to an error that says so."""
        confidence, has_confidence = confidence_column(table.schema), False
        for part in table.read():
            part = part.filter(pc.field("run_id") >= self.first_run)
            for word in (self.search or "").split():
                pattern = rf"(^|[^\pL\pN]){re.escape(word)}($|[^\pL\pN])" if word.isascii() else re.escape(word)
                part = part.filter(pc.match_substring_regex(part["caption"], pattern, ignore_case=True))
            has_confidence |= part[confidence].null_count < len(part)
            if self.min_confidence:
                part = _without_doubtful(part, pc.less(part[confidence], self.min_confidence), self.min_confidence)
            yield _in_sentence_case(part) if self.sentence_case else part
        if self.min_confidence and not has_confidence:
            log.warning("none of these captions has a confidence, so `min_confidence` left none out")


def _with(part: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return part.set_column(part.column_names.index(name), name, values)


def _without_doubtful(part: pa.Table, is_doubtful: pa.ChunkedArray, cut: float) -> pa.Table:
    replacements = {"caption": None, "error_kind": "doubtful", "error": f"Its confidence is below {cut}."}
    for name, text in replacements.items():
        part = _with(part, name, pc.if_else(is_doubtful.fill_null(False), pa.scalar(text, pa.string()), part[name]))
    return part


def _in_sentence_case(part: pa.Table) -> pa.Table:
    captions = [text and sentence_case(text) for text in part["caption"].to_pylist()]
    others = [texts and list(map(sentence_case, texts)) for texts in part["alternatives"].to_pylist()]
    part = _with(part, "caption", pa.array(captions, pa.string()))
    return _with(part, "alternatives", pa.array(others, part["alternatives"].type))
