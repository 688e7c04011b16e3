"""Counting a stream of texts in bounded memory. Both counts are exact until there are many different texts."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable

_MOST_KEPT, _HASHES = 100_000, 2**64


class Commonest:
    """When too many texts are counted, the rarer half is forgotten. So a count can be a little low."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, texts: Iterable[str]) -> None:
        self._counts.update(texts)
        if len(self._counts) > _MOST_KEPT:
            self._counts = Counter(dict(self._counts.most_common(_MOST_KEPT // 2)))

    def top(self, count: int) -> list[tuple[str, int]]:
        return self._counts.most_common(count)


class Distinct:
    """Keeps the smallest hashes. The more texts there are, the smaller the largest of those is."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self._limit = _HASHES

    def add(self, texts: Iterable[str]) -> None:
        hashes = (int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) for text in texts)
        self._hashes.update(each for each in hashes if each < self._limit)
        if len(self._hashes) > _MOST_KEPT:
            *kept, self._limit = heapq.nsmallest(_MOST_KEPT // 2, self._hashes)
            self._hashes = set(kept)

    def __str__(self) -> str:
        estimate = len(self._hashes) * _HASHES // self._limit
        return f"{estimate:,}" if self._limit == _HASHES else f"about {round(estimate, -3):,}"
