"""Telling the photos of our own training sets from the user's, during a walk through a folder."""

import re
from collections.abc import Container

from ray_caption.artifacts.export_record import TRAINING_SET_FILE, ExportRecord
from ray_caption.storage import files

_IN_A_SET = re.compile(rf"/({re.escape(TRAINING_SET_FILE)}|\d{{6}}\.tar|[0-9a-f]{{2}}/[0-9a-f]{{16}}\.\w+)$")
"""A set's record, a shard or a photo, from the set's folder on."""
_LONGEST_IN_A_SET = 40  # Searching only the end of a path is quicker.


class ExportedFiles:
    """Learns of each training set from its record. A store that is listed side by side may give other files first."""

    def __init__(self) -> None:
        self._names: dict[str, Container[str] | None] = {}
        """By folder. None for a record that does not list its files, which then claims them all."""
        self._asked: set[str] = set()

    def __call__(self, path: str, root: str) -> bool:
        """Whether the file is in a training set below `root`. One that the user has named as `root` is wanted."""
        if found := _IN_A_SET.search(path, len(path) - _LONGEST_IN_A_SET):
            self._read_record(path[: found.start()], root)
        for folder, names in self._names.items():
            is_inside = path.startswith(f"{folder}/") and not files.is_under(root, folder)
            if is_inside and (names is None or path[len(folder) + 1 :] in names):
                return True
        return False

    def _read_record(self, folder: str, root: str) -> None:
        if folder not in self._asked and not files.is_under(root, folder):
            self._asked.add(folder)
            if record := ExportRecord.find(files.join(folder, TRAINING_SET_FILE)):
                self._names[folder] = {*record.digests, *record.earlier_digests} or None
