"""Finding a file whose path was typed on another system."""

import functools
import posixpath
import unicodedata
from collections import defaultdict

from ray_caption.sources.folders import without_raw_twins
from ray_caption.sources.uris import is_image_name
from ray_caption.storage import files


def loose_name(file: str) -> str:
    """Windows and macOS ignore case, and spell accents their own ways."""
    return unicodedata.normalize("NFC", files.name(file)).casefold()


def loose_names(path: str) -> list[str]:
    """A table may leave out the suffix, and a spreadsheet then drops a number's leading zeros."""
    stem = posixpath.splitext(loose_name(path))[0]
    return list(dict.fromkeys([loose_name(path), stem, (stem.lstrip("0") or "0") if stem.isdecimal() else stem]))


class Respeller:
    """Looks in each folder once."""

    def __init__(self) -> None:
        self._entries = functools.lru_cache(maxsize=1024)(self._list)
        self._folder = functools.lru_cache(maxsize=1024)(self._find_folder)

    def __call__(self, path: str) -> str | None:
        """The one existing file that the path can mean."""
        if files.is_remote(path):  # A prefix can be too large to list, so only the accents are tried.
            forms = {unicodedata.normalize(form, path) for form in ("NFC", "NFD")} - {path}
            return next((form for form in forms if files.stat(form)), None)
        return self._find(posixpath.normpath(path.replace("\\", "/")))

    def _find(self, path: str) -> str | None:
        folder = self._folder(files.parent(path))
        names = self._entries(folder).get(loose_name(path), []) if folder else []
        names = [files.name(path)] if files.name(path) in names else without_raw_twins(names)
        return files.join(folder, names[0]) if folder and len(names) == 1 else None

    def _find_folder(self, path: str) -> str | None:
        return path if files.is_folder(path) else self._find(path) if path.count("/") < 64 else None

    def _list(self, folder: str) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for name in files.list_names(folder):
            for key in loose_names(name) if is_image_name(name) else [loose_name(name)]:
                entries[key].append(name)
        return entries
