"""Which rows fit a query best."""

from typing import TypedDict

import numpy as np

from ray_caption.retrieval.index import Index
from ray_caption.retrieval.vectors import Floats

_MODEL_BONUS, _PERSON_BONUS = 0.04, 0.2
"""Added to the cosine of a row that has all the words. A person may know what no vector shows, such as a name."""
_MOST_WORD_MATCHES = 500


class Match(TypedDict):
    """One photo that a search found."""

    uri: str
    caption: str
    score: float


def by_words(index: Index, text: str, top: int) -> list[Match]:
    return [_match(index, row, score) for row, score in index.texts.ranked(text, min(top, index.rows))]


def by_vector(index: Index, query: Floats, top: int, text: str | None = None) -> list[Match]:
    """By cosine. With the query's `text`, a row that has all its words gets a bonus."""
    assert index.vectors is not None
    bonuses = _word_bonuses(index, text) if text else {}
    places = index.shortlist.pick(query, top) if index.shortlist else np.arange(len(index.vectors))
    places = np.union1d(places, index.places_of(np.fromiter(bonuses, np.int64)))
    cosines = index.vectors.cosines(query, places)
    scores = dict(zip(index.ids_at(places).tolist(), cosines.tolist(), strict=True))
    last_cosine = float(np.sort(cosines)[-top:][0])
    for row, bonus in bonuses.items():
        scores[row] = scores.get(row, last_cosine) + bonus  # A row without a vector only just makes the list.
    return [_match(index, row, scores[row]) for row in sorted(scores, key=scores.__getitem__, reverse=True)[:top]]


def _word_bonuses(index: Index, text: str) -> dict[int, float]:
    bonuses: dict[int, float] = {}
    for bonus, by_person in ((_MODEL_BONUS, False), (_PERSON_BONUS, True)):
        rows = index.texts.with_all_words(text, _MOST_WORD_MATCHES + 1, by_person)
        if len(rows) <= _MOST_WORD_MATCHES:  # Words that very many rows have single out none.
            bonuses |= dict.fromkeys(rows, bonus)
    return bonuses


def _match(index: Index, row: int, score: float) -> Match:
    uri, caption = index.texts.uri_and_caption(row)
    return {"uri": uri, "caption": caption, "score": score}
