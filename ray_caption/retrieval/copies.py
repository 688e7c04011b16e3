"""Groups of near copies. Vectors suggest a few pairs for each photo, and the photos' pixels decide."""

import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_caption.config.settings import BatchSettings, UrlSettings
from ray_caption.errors import InputError, TemporaryError
from ray_caption.images.formats import DecodeOptions
from ray_caption.images.loading import images_of, load_blocks
from ray_caption.progress import counted, log, meter
from ray_caption.retrieval.comparing import SIDE, THUMBNAIL, are_copies, layouts, thumbnails
from ray_caption.retrieval.index import open_index
from ray_caption.retrieval.neighbours import distinct, near_pairs, shortened
from ray_caption.retrieval.vectors import Places
from ray_caption.sources.reading import as_items
from ray_caption.storage import files
from ray_caption.storage.tables import ErrorKind

LEAST_EMBEDDING_COSINE, _LEAST_LAYOUT_COSINE = 0.6, 0.7
_LEAST_FOR_EMBEDDINGS = 1000
"""In a smaller output, the mean that is taken from each embedding says too little. Reading it all is quick."""
_PHOTOS_AT_ONCE, _BLOCK = 10_000, 64


def find_copies(output: files.PathLike, urls: UrlSettings) -> list[list[str]]:
    """Each group's `uri`s in order, and the groups in the order of their first."""
    uris, with_vectors, pairs = _pairs_by_embedding(output)
    by_layout = with_vectors < max(len(uris), _LEAST_FOR_EMBEDDINGS)
    wanted = np.arange(len(uris)) if by_layout else np.unique(pairs)
    if len(wanted) < 2:
        return []
    uris, pairs = uris.take(wanted), np.searchsorted(wanted, pairs)
    with tempfile.TemporaryFile() as file:
        readable = []
        for made, was_read in _read_thumbnails(uris, urls):
            file.write(made.tobytes())
            readable.append(was_read)
        file.flush()
        small, is_readable = np.asarray(np.memmap(file, THUMBNAIL, "r")), np.concatenate(readable)
        if by_layout:
            places = np.flatnonzero(is_readable)
            vectors = np.concatenate(
                [layouts(small[at : at + _PHOTOS_AT_ONCE]) for at in range(0, len(small), _PHOTOS_AT_ONCE)]
            )
            pairs = distinct(np.concatenate([pairs, places[near_pairs(vectors[places], _LEAST_LAYOUT_COSINE)]]))
        groups = _groups(small, pairs[is_readable[pairs].all(axis=1)])
    return sorted(sorted(uris[place].as_py() for place in group) for group in groups)


def _pairs_by_embedding(output: files.PathLike) -> tuple[pa.Array, int, Places]:
    """All `uri`s, how many of the first have vectors, and the near pairs among those."""
    with open_index(output) as index:
        uris, short = index.texts.uris(), shortened(index.vectors) if index.vectors else None
    if short is None:
        return uris, 0, np.empty((0, 2), np.intp)
    return uris, len(short), near_pairs(short, LEAST_EMBEDDING_COSINE)


def _read_thumbnails(uris: pa.Array, urls: UrlSettings) -> Iterator[tuple[NDArray[np.void], NDArray[np.bool_]]]:
    """A block at a time, with whether each could be read. It warns of those that could not."""
    settings, errors = BatchSettings(), []
    options = DecodeOptions(SIDE, "bicubic", settings.max_pixels)
    with meter("Reading", len(uris)) as shown:
        for start in range(0, len(uris), _PHOTOS_AT_ONCE):
            items = as_items(uris[start : start + _PHOTOS_AT_ONCE].to_pylist())
            for block in load_blocks(items, options, settings, _BLOCK, urls):
                was_read = block["error"].is_null().to_numpy()
                for row in block.select(["uri", "error", "error_kind"]).filter(~was_read).to_pylist():
                    if row["error_kind"] == ErrorKind.UNREACHABLE:
                        raise TemporaryError(f"Storage did not answer for {row['uri']}. Run it again.")
                    errors.append(f"{row['uri']}: {row['error']}")
                yield thumbnails(np.asarray(images_of(block, np.arange(len(block)), options))), was_read
                shown.update(shown.done + len(block))
    if len(errors) == len(uris):
        raise InputError(f"Copies are told by their pixels, and no photo can be read now. {errors[0]}")
    if errors:
        log.warning("left out %s that cannot be read now, such as %s", counted(len(errors), "photo"), errors[0])


def _groups(small: NDArray[np.void], pairs: Places) -> list[list[int]]:
    """A copy of a copy joins the group too."""
    group_of: dict[int, list[int]] = {}
    with meter("Comparing", len(pairs), "pairs") as shown:
        for one, other in map(np.ndarray.tolist, pairs):
            first, second = group_of.get(one, [one]), group_of.get(other, [other])
            if first is not second and are_copies(small[one], small[other]):
                smaller, larger = sorted([first, second], key=len)
                larger += smaller
                group_of |= dict.fromkeys([one, other, *smaller], larger)
            shown.update(shown.done + 1)
    return [group for place, group in group_of.items() if place == group[0]]
