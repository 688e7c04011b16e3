"""The gallery of a caption output. However many rows there are, it shows a fixed number of each thing."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, BinaryIO

import pyarrow as pa

from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.artifacts.corrections import is_by_person
from ray_caption.artifacts.recipe import Recipe
from ray_caption.config.settings import UrlSettings
from ray_caption.datasets.corpus import hash_fraction
from ray_caption.exports.selection import keyword_columns, scored_keywords, sure_keywords
from ray_caption.pages.rendering import pictures_of, render, script
from ray_caption.pages.tallies import Commonest, Distinct
from ray_caption.sources.uris import image_name
from ray_caption.sources.urls import SIGNED_URL

_SAMPLE, _DOUBTFUL, _COMMONEST, _ERRORS_EACH = 48, 24, 15, 5
_KEYWORDS_EACH = 8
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
    references = [name for name in schema.names if name.lower() in _REFERENCE_COLUMNS]
    for part in parts:
        shown = part.select([name for name in part.column_names if name in (*_COLUMNS, SIGNED_URL)])
        shown = shown.append_column("references", part[references[0]] if references else pa.nulls(len(part)))
        rows = shown.append_column("confidence", part[confidence_column(schema)]).to_pylist()
        keywords.add(word for words in sure_keywords(part) for word in words)
        for row, scored, by_person in zip(rows, scored_keywords(part), is_by_person(part), strict=True):
            row["by_person"] = by_person
            if by_person:  # The model may have failed on it.
                row["error_kind"], row["topics"] = None, row["topics"] or []
            row["keywords"] = scored[:_KEYWORDS_EACH]
            row["doubtful"] = row["confidence"] is not None and row["confidence"] < recipe.min_confidence
            doubtful_count += row["doubtful"]
            kind = row["error_kind"]
            if kind and len(examples[kind]) < _ERRORS_EACH:
                examples[kind].append(row)
        failures.update(row["error_kind"] for row in rows if row["error_kind"])
        good = [row for row in rows if not row["error_kind"]]
        captioned += len(good)
        captions.add(row["caption"] for row in good)
        distinct.add(row["caption"] for row in good)
        model_ids.update(row["model_id"] for row in good)
        topics.add(topic for row in good for topic in row["topics"])
        # By a hash, so that the sample stays much the same as the output grows.
        sample = heapq.nsmallest(_SAMPLE, sample + good, key=lambda row: hash_fraction(row["uri"], "gallery"))
        doubtful = heapq.nsmallest(_DOUBTFUL, doubtful + [row for row in good if _has_a_number(row)], key=_sureness)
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


def _has_a_number(row: dict[str, Any]) -> bool:
    return row["confidence"] is not None or row["score"] is not None


def _sureness(row: dict[str, Any]) -> tuple[float, float]:
    """Rows without a confidence come after those with one, in the order of their scores."""
    return 1 if row["confidence"] is None else row["confidence"], row["score"] or 0


def _references(row: dict[str, Any]) -> list[str]:
    texts = row["references"] if isinstance(row["references"], list) else [row["references"]]
    return [text for text in texts if isinstance(text, str) and text.strip()]
