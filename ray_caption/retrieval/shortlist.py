"""The first step of a search in a large output: FAISS scans a short code for each row, and picks the likely ones.

Every code is scanned, since a text's vector lies far from all photos' and so has no nearest cluster.
"""

from pathlib import Path

import faiss
import numpy as np

from ray_caption.progress import meter
from ray_caption.retrieval.vectors import Floats, PartVectors, Places, Vectors, map_array, principal_axes, save_array

_DIMENSIONS, _BITS, _DIMENSIONS_A_CODE = 384, 4, 2
_SAMPLE, _CODEBOOK_SAMPLE = 20_000, 1_000
_LEAST_PICKED, _PICKED_FOR_EACH = 500, 20


class Shortlist:
    """Product quantisation of the vectors' main directions. The codes are kept, in a file for each part."""

    def __init__(self, folder: Path, name: str, vectors: Vectors) -> None:
        """A new `name` fits the quantiser anew."""
        paths = [folder / f"{name}.{each}.npy" for each in ("projection", "codebook")]
        if not all(map(Path.exists, paths)):
            for path, values in zip(paths, _fit(vectors), strict=True):
                save_array(path, values)
        projection, codebook = map(np.load, paths)
        self._shift, self._axes = projection[0], projection[1:]
        plain = _empty_index(self._axes.shape[1])
        faiss.copy_array_to_vector(codebook, plain.pq.centroids)
        plain.is_trained = True
        with meter("Coding", len(vectors.parts), "parts") as shown:
            for part in vectors.parts:
                path = folder / f"{part.name}.{name}.npy"
                if not path.exists():
                    save_array(path, self._codes(plain, part))
                plain.add_sa_codes(map_array(path))
                shown.update(shown.done + 1)
        self._index = faiss.IndexPQFastScan(plain)  # type: ignore[arg-type]
        self._plain = plain  # The fast index points into it.

    def _codes(self, plain: faiss.IndexPQ, part: PartVectors) -> np.ndarray:
        return plain.sa_encode(part.read() @ self._axes - self._shift)

    def pick(self, query: Floats, wanted: int) -> Places:
        """Enough places for the best `wanted` to be among them."""
        count = min(self._index.ntotal, max(_LEAST_PICKED, _PICKED_FOR_EACH * wanted))
        _, (places,) = self._index.search(query[None] @ self._axes, count)
        return places[places >= 0]


def _empty_index(dimensions: int) -> faiss.IndexPQ:
    return faiss.IndexPQ(dimensions, dimensions // _DIMENSIONS_A_CODE, _BITS, faiss.METRIC_INNER_PRODUCT)


def _fit(vectors: Vectors) -> tuple[Floats, Floats]:
    """The projection, whose first row is its shift, and the codebook."""
    every, random = slice(None, None, max(1, len(vectors) // _SAMPLE)), np.random.default_rng(0)
    sample = random.permutation(np.concatenate([part.read(every) for part in vectors.parts]))
    dimensions = min(_DIMENSIONS, sample.shape[1] // _DIMENSIONS_A_CODE * _DIMENSIONS_A_CODE)
    centre, axes = principal_axes(sample, dimensions)
    # A random rotation gives each code an equal share of the variance.
    axes = axes @ np.linalg.qr(random.standard_normal((dimensions, dimensions), np.float32)).Q
    index = _empty_index(dimensions)
    index.pq.cp.min_points_per_centroid = 1
    index.train((sample[:_CODEBOOK_SAMPLE] - centre) @ axes)
    return np.vstack([centre @ axes, axes]), faiss.vector_to_array(index.pq.centroids)
