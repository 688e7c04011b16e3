"""The gallery of a caption output. However many rows there are, it shows a fixed number of each thing."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import confidence_column, count_doubtful
from ray_caption.artifacts.corrections import is_by_person
from ray_caption.artifacts.recipe import Recipe
from ray_caption.config.settings import UrlSettings
from ray_caption.exports.selection import keyword_columns, scored_keywords, sure_keywords
from ray_caption.pages.rendering import pictures_of, render, script
from ray_caption.pages.tallies import Commonest, Distinct
from ray_caption.sources.uris import image_name
from ray_caption.sources.urls import SIGNED_URL
from ray_caption.storage.text_columns import text_hashes

_SAMPLE, _DOUBTFUL, _COMMONEST, _ERRORS_EACH = 48, 24, 15, 5
_KEYWORDS_EACH = 8
_RANK = "_rank"
_COLUMNS = ["uri", "caption", "score", "topics", "error", "error_kind", "model_id"]
_REFERENCE_COLUMNS = ("captions", "references", "input_caption")
"""Of a corpus or a list. A list's `caption` is stored as the last."""


def write_gallery(
    parts: Iterable[pa.Table], schema: pa.Schema, file: BinaryIO, recipe: Recipe, urls: UrlSettings | None = None
) -> int:
    """Write the page, and return the number of rows that it covers."""
    sample, doubtful, doubtful_count = list[dict[str, Any]](), list[dict[str, Any]](), 0
    captions, topics, keywords, distinct = Commonest(), Commonest(), Commonest(), Distinct()
    captioned, failures = 0, Counter[str]()
    examples, model_ids = defaultdict[str, list[dict[str, Any]]](list), set[str]()
    confidence = confidence_column(schema)
    for part in parts:
        keywords.add(pa.chunked_array([sure_keywords(part).flatten()]))
        doubtful_count += count_doubtful(part[confidence].cast(pa.float64()), recipe.min_confidence)
        kinds = pc.if_else(is_by_person(part), None, part["error_kind"])  # The model may have failed on it.
        part = part.set_column(part.column_names.index("error_kind"), "error_kind", kinds)
        for kind in kinds.drop_null().unique().to_pylist():
            failed = part.filter(pc.equal(kinds, kind))
            failures[kind] += len(failed)
            examples[kind] += _shown(failed.slice(0, _ERRORS_EACH - len(examples[kind])), recipe)
        good = part.filter(kinds.is_null()) if kinds.null_count < len(part) else part
        captioned += len(good)
        captions.add(good["caption"])
        distinct.add(good["caption"])
        model_ids.update(good["model_id"].unique().to_pylist())
        topics.add(pc.list_flatten(good["topics"]))
        # By a hash, so that the sample stays much the same as the output grows.
        ranks = text_hashes(good["uri"])
        lowest = good.append_column(_RANK, [ranks]).take(np.argsort(ranks)[:_SAMPLE])
        sample = heapq.nsmallest(_SAMPLE, sample + _shown(lowest, recipe), key=lambda row: row[_RANK])
        doubtful = heapq.nsmallest(_DOUBTFUL, doubtful + _shown(_least_sure(good), recipe), key=_sureness)
    names = {row["uri"]: row.get(SIGNED_URL) or row["uri"] for row in sample + doubtful}
    pictures = pictures_of(names, urls)
    described = {choice.model_id: choice.describe_model() for choice in recipe.choices}
    tallies = {"captions": captions, "topics": topics} | ({"keywords": keywords} if keyword_columns(schema) else {})
    page = render(
        "gallery.html",
        sample=sample,
        doubtful=doubtful,
        pictures=pictures,
        name_of=image_name,
        references_of=_references,
        script=script("gallery.js"),
        # The rows of an unfinished upgrade have other models too.
        models=[described.get(each, each) for each in sorted(model_ids)],
        fallback_id=recipe.fallback and recipe.fallback.model_id,
        min_confidence=recipe.min_confidence,
        doubtful_count=doubtful_count,
        captioned=captioned,
        distinct=distinct,
        failed=failures.total(),
        commonest={kind: tally.top(_COMMONEST) for kind, tally in tallies.items()},
        failures=[(kind, count, examples[kind]) for kind, count in failures.most_common()],
    )
    file.write(page)
    return captioned + failures.total()


def _shown(rows: pa.Table, recipe: Recipe) -> list[dict[str, Any]]:
    """What the page needs of a few rows."""
    references = [name for name in rows.column_names if name.lower() in _REFERENCE_COLUMNS]
    shown = rows.select([name for name in rows.column_names if name in (*_COLUMNS, SIGNED_URL, _RANK)])
    shown = shown.append_column("references", rows[references[0]] if references else pa.nulls(len(rows)))
    found: list[dict[str, Any]] = shown.append_column("confidence", rows[confidence_column(rows.schema)]).to_pylist()
    for row, scored, by_person in zip(found, scored_keywords(rows), is_by_person(rows), strict=True):
        row |= {"by_person": by_person, "topics": row["topics"] or [], "keywords": scored[:_KEYWORDS_EACH]}
        row["doubtful"] = row["confidence"] is not None and row["confidence"] < recipe.min_confidence
    return found


def _least_sure(rows: pa.Table) -> pa.Table:
    """Of those with a confidence or a score, the first in the order of `_sureness`."""
    confidences, scores = rows[confidence_column(rows.schema)], rows["score"]
    order = np.lexsort((scores.fill_null(0).to_numpy(), confidences.fill_null(1).to_numpy()))
    has_a_number = pc.or_(confidences.is_valid(), scores.is_valid()).to_numpy()
    return rows.take(order[has_a_number[order]][:_DOUBTFUL])


def _sureness(row: dict[str, Any]) -> tuple[float, float]:
    """Rows without a confidence come after those with one, in the order of their scores."""
    return 1 if row["confidence"] is None else row["confidence"], row["score"] or 0


def _references(row: dict[str, Any]) -> list[str]:
    texts = row["references"] if isinstance(row["references"], list) else [row["references"]]
    return [text for text in texts if isinstance(text, str) and text.strip()]
