"""Telling the photos of our own training sets from the user's, during a walk through a folder."""

from collections.abc import Container

from ray_caption.artifacts.export_record import TRAINING_SET_FILE, ExportRecord
from ray_caption.storage import files

_RECORD = f"/{TRAINING_SET_FILE}"


class ExportedFiles:
    """Learns of each training set from its record. That sorts before the set's files, so no request is added."""

    def __init__(self) -> None:
        self._names: dict[str, Container[str] | None] = {}
        """By folder. None for a record that does not list its files, which then claims them all."""

    def __call__(self, path: str, root: str) -> bool:
        """Whether the file is in a training set below `root`. One that the user has named as `root` is wanted."""
        if path.endswith(_RECORD) and (record := ExportRecord.find(path)):
            listed = {*record.digests, *record.earlier_digests}
            self._names[files.parent(path)] = listed or None
        for folder, names in self._names.items():
            is_inside = path.startswith(f"{folder}/") and not files.is_under(root, folder)
            if is_inside and (names is None or path[len(folder) + 1 :] in names):
                return True
        return False
