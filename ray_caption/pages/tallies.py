"""Counting a stream of texts in bounded memory. Both counts are exact until there are many different texts."""

import numpy as np
import pyarrow as pa

from ray_caption.storage.text_columns import text_hashes

_MOST_KEPT, _HASHES = 100_000, 2**64
_COUNTS = pa.schema({"values": pa.string(), "counts": pa.int64()})


class Commonest:
    """When too many texts are counted, the rarer half is forgotten. So a count can be a little low."""

    def __init__(self) -> None:
        self._counts = _COUNTS.empty_table()
        """A text may have several rows, until they are summed."""

    def add(self, texts: pa.ChunkedArray) -> None:
        counts = pa.table(texts.drop_null().value_counts().flatten(), schema=_COUNTS)
        self._counts = pa.concat_tables([self._counts, counts])
        if len(self._counts) > _MOST_KEPT:
            ranked = self._ranked()
            self._counts = ranked.slice(0, _MOST_KEPT // 2) if len(ranked) > _MOST_KEPT else ranked

    def top(self, count: int) -> list[tuple[str, int]]:
        return [(row["values"], row["counts"]) for row in self._ranked().slice(0, count).to_pylist()]

    def _ranked(self) -> pa.Table:
        """Of two with the same count, the one that came first leads."""
        texts = self._counts["values"].combine_chunks().dictionary_encode()
        sums = np.bincount(texts.indices.to_numpy(), self._counts["counts"].to_numpy()).astype(np.int64)
        return pa.table([texts.dictionary, sums], schema=_COUNTS).take(np.argsort(-sums, kind="stable"))


class Distinct:
    """Keeps the smallest hashes. The more texts there are, the smaller the largest of those is."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self._limit = _HASHES

    def add(self, texts: pa.ChunkedArray) -> None:
        hashes = text_hashes(texts)
        self._hashes.update(hashes[hashes <= self._limit - 1].tolist())
        if len(self._hashes) > _MOST_KEPT:
            *kept, self._limit = np.sort(np.fromiter(self._hashes, np.uint64))[: _MOST_KEPT // 2].tolist()
            self._hashes = set(kept)

    def __str__(self) -> str:
        estimate = len(self._hashes) * _HASHES // self._limit
        return f"{estimate:,}" if self._limit == _HASHES else f"about {round(estimate, -3):,}"
