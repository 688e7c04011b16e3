"""A uniform sample of a listing, drawn as it streams past."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass
class Sample:
    """The images whose `uri` has the lowest hash. The order of the listing does not matter to the draw."""

    size: int
    seed: int = 0
    drawn_from: int = field(default=0, init=False)
    """The entries that the draw has seen."""

    def draw(self, batches: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
        """The sample keeps the listing's order, in which containers are quick to read."""
        kept, hashes = schema.empty_table(), np.empty(0, np.uint64)
        for batch in batches:
            self.drawn_from += len(batch)
            hashes = np.concatenate([hashes, self._hashes(batch)])
            _, first_places = np.unique(hashes, return_index=True)  # An image that is named twice counts once.
            lowest = np.sort(first_places[: self.size])
            kept, hashes = pa.concat_tables([kept, batch]).take(lowest), hashes[lowest]
        yield kept

    def _hashes(self, batch: pa.Table) -> NDArray[np.uint64]:
        digests = (blake2b(f"{self.seed}:{uri}".encode(), digest_size=8).digest() for uri in batch["uri"].to_pylist())
        return np.frombuffer(b"".join(digests), "<u8")
