"""URLs of one list that differ only in a token. There the token names the photo, so it cannot just be dropped."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from ray_caption.sources.urls import url_uri


class TokenNames:
    """Gives such URLs a `uri` each, whatever their order. A list without tokens is not read a second time."""

    def __init__(self, read_signed_urls: Callable[[], Iterable[pa.Array]]) -> None:
        self._read_signed_urls = read_signed_urls

    def told_apart(self, uris: pa.Array, signed_urls: pa.Array) -> pa.Array:
        """The `uris` of some of the list's rows, with the token's hash in those that another token shares."""
        if signed_urls.null_count == len(signed_urls):
            return uris
        spelled = uris.to_pylist()
        for place, url in enumerate(signed_urls.to_pylist()):
            hashed = url and url_uri(url, hash_tokens=True)
            if hashed and hashed != spelled[place] and hash(spelled[place]) in self._shared:
                spelled[place] = hashed
        return pa.array(spelled, pa.string())

    @functools.cached_property
    def _shared(self) -> set[int]:
        """The hash of each `uri` that comes with several tokens. Hashes take 16 bytes for each URL of the list."""
        pairs = [np.empty((0, 2), np.int64)]
        for batch in self._read_signed_urls():
            urls = batch.drop_null().to_pylist()
            hashes = [(hash(url_uri(url)), hash(url_uri(url, hash_tokens=True))) for url in urls]
            pairs.append(np.array(hashes, np.int64).reshape(-1, 2))
        uris, tokens = np.unique(np.unique(np.concatenate(pairs), axis=0)[:, 0], return_counts=True)
        return set(uris[tokens > 1].tolist())
