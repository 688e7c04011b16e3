"""Finding the rows of an output that a person's table names, however it spells their photos."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_caption.sources.spelling import loose_name, loose_names
from ray_caption.sources.uris import MEMBER_SCHEMES, file_uri, image_name, image_names, is_url, parse_uri
from ray_caption.sources.urls import url_uri
from ray_caption.storage import files

_Key = tuple[str, str]


class RowFinder:
    """A name is a `uri`, a path from the folder `home`, or the end of a path. Failing that, case and suffix may differ.

    A path in another folder never matches by its file name alone, as that may be another photo.
    """

    def __init__(self, names: Iterable[str], home: str) -> None:
        self._home, self._resolve = home, files.resolver()
        self._keys = {name: self._keys_of(name) for name in names}
        self._wanted = {key for keys in self._keys.values() for key in keys}
        self._file_names = {loose_name(image_name(text)) for _, text in self._wanted}
        self._rough_names = _roughly(pa.array(filter(str.isascii, self._file_names), pa.string()))
        self._found: dict[_Key, list[str]] = defaultdict(list)

    def offer(self, uris: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Show it some rows. Returns whether some name may mean each."""
        names = image_names(uris)
        # This rules out most rows cheaply. Arrow folds case as Python does only in ASCII.
        may_fit = pc.or_(pc.is_in(_roughly(names), self._rough_names), pc.match_substring_regex(names, r"[^ -~]|[/\\]"))
        is_named = np.array(may_fit, np.bool_)
        is_named[is_named] = list(map(self._offer, uris.filter(may_fit).to_pylist()))
        return is_named

    def _offer(self, uri: str) -> bool:
        spellings = loose_names(image_name(uri))
        if self._file_names.isdisjoint(spellings):
            return False
        address = parse_uri(uri)
        folders = (f"{address.path}/{address.member}" if address.member else address.path.partition("?")[0]).split("/")
        starts = ["".join(f"{name}/" for name in folders[start:-1]) for start in range(len(folders))]
        keys = {("uri", uri), *(("end", start + image_name(uri)) for start in starts)}
        keys |= {("loose", _loose(start) + spelling) for start in starts for spelling in spellings}
        for key in keys & self._wanted:
            self._found[key].append(uri)
        return not keys.isdisjoint(self._wanted)

    def rows_of(self, name: str) -> list[str]:
        """The `uri`s that fit it best, once every row has been offered."""
        return next((self._found[key] for key in self._keys[name] if key in self._found), [])

    def _keys_of(self, name: str) -> list[_Key]:
        """Surest first."""
        if is_url(name):
            return [("uri", name), ("uri", url_uri(name, hash_tokens=True)), ("uri", url_uri(name))]
        if name.startswith((*MEMBER_SCHEMES, "file://")):
            return [("uri", name)]
        path = name.replace("\\", "/")
        whole = files.normalise(path if files.is_remote(path) else posixpath.join(self._home, path))
        from_home = [] if "\0" in whole else [("uri", file_uri(self._resolve(whole)))]
        end = path.removeprefix("./")
        return [("uri", name), *from_home, ("end", end), ("loose", _loose(whole)), ("loose", _loose(end))]


def _roughly(names: pa.Array) -> pa.Array:
    """What all the `loose_names` of a name in ASCII have in common."""
    return pc.ascii_ltrim(pc.list_element(pc.split_pattern(pc.ascii_lower(names), ".", max_splits=1), 0), "0")


def _loose(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
