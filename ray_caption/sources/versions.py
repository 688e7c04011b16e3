"""The versions of many entries of a list at once: from one listing of their prefix, or from their container's index."""

import itertools
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo

_OBJECTS_PER_ENTRY = 20
"""A list may name a few objects of a huge prefix. So a listing goes only this far for each entry that it serves."""
_PAGE = 1000
_WORTH_A_LISTING = {"s3": 50}
_WORTH_A_WHOLE_LISTING = 5000
"""Entries, in a store whose folders can only be listed whole."""


@dataclass
class _Walk:
    """A listing of one prefix, which goes on when more entries call for it."""

    objects: Iterator[FileInfo]
    allowance: int = 0


class KnownVersions:
    """Versions by `uri`. They are kept on disk, as a shuffled list asks for millions in any order."""

    def __init__(self) -> None:
        # A database without a name is temporary. The listing moves between threads, but only one uses it at a time.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE known (uri TEXT PRIMARY KEY, size INTEGER, version TEXT) WITHOUT ROWID")
        self._walks: dict[str, _Walk] = {}

    def close(self) -> None:
        self._database.close()

    def add(self, found: Iterable[tuple[str, int | None, str]]) -> None:
        """Each is a `uri`, a size and a version."""
        self._database.executemany("INSERT OR REPLACE INTO known VALUES (?, ?, ?)", found)

    def find(self, uris: Iterable[str]) -> dict[str, FileInfo]:
        query = "SELECT uri, size, version FROM known WHERE uri IN (SELECT value FROM json_each(?))"
        return {row[0]: FileInfo(*row) for row in self._database.execute(query, [json.dumps(list(uris))])}

    def find_objects(self, paths: Sequence[str]) -> dict[str, FileInfo]:
        """Those of an object store that a listing gives cheaply. Each of the others needs a request of its own."""
        by_bucket = defaultdict(list)
        for path in paths:
            by_bucket[tuple(path.split("/", 3)[:3])].append(path)
        for entries in by_bucket.values():
            self._list_for(entries)
        return self.find(paths)

    def _list_for(self, entries: Sequence[str]) -> None:
        folder = files.common_folder(map(files.parent, entries))
        folder = min((root for root in self._walks if files.is_under(folder, root)), key=len, default=folder)
        if folder not in self._walks:
            scheme, below = files.split_scheme(folder)
            if not below or len(entries) < _WORTH_A_LISTING.get(scheme, _WORTH_A_WHOLE_LISTING):
                return
            self._walks[folder] = _Walk(files.walk(folder))
        walk, wanted = self._walks[folder], set(entries) - self.find(entries).keys()
        walk.allowance += _OBJECTS_PER_ENTRY * len(entries)
        while wanted and walk.allowance > 0:
            try:
                page = list(itertools.islice(walk.objects, _PAGE))
            except (PermissionError, FileNotFoundError):  # A role may have the right to read, and not to list.
                return
            if not page:
                return
            self.add((info.path, info.size, info.version) for info in page)
            wanted.difference_update(info.path for info in page)
            walk.allowance -= len(page)
