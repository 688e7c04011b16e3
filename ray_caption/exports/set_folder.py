"""The folder of a training set. A new set is written aside, and takes the earlier one's place only when it is whole."""

import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from ray_caption.artifacts.export_record import TRAINING_SET_FILE, ExportRecord, digest_of, stored_digest
from ray_caption.errors import InputError
from ray_caption.exports.selection import is_large_loss
from ray_caption.progress import counted, log
from ray_caption.storage import files
from ray_caption.storage.threads import map_ahead

METADATA = "metadata.jsonl"
_STAGING = ".ray-caption-unfinished"
_AT_ONCE = 16
_PHOTO = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{14}\.\w+")
_MEMBER = re.compile(r"[0-9a-f]{16}\.(jpg|txt|json)")


class SetFolder:
    """Write the files within `staging`, and then `commit`. Only files on our own record are replaced or deleted."""

    def __init__(self, path: str, overwrite: bool, only_new_rows: bool) -> None:
        if files.stat(path):
            raise InputError(f"{path} is a file. Name a folder for a training set.")
        self._path, self._overwrite = path, overwrite
        self._record_path = files.join(path, TRAINING_SET_FILE)
        record = ExportRecord.find(self._record_path)
        if not (overwrite or record) and any(name[0] != "." for name in files.list_names(path)):
            raise InputError(
                f"{path} has files, and is not an earlier export. Use another folder, or `overwrite=True`."
            )
        if record and only_new_rows and not overwrite:
            raise InputError(
                f"{path} has a training set, which the rows after `since` would replace. "
                "Leave out `since` to bring it up to date, or use another folder, or `overwrite=True`."
            )
        self._earlier = _list_files(path) if record and record.photos is None else record or ExportRecord()
        self._digests: dict[str, str] = {}

    @contextmanager
    def staging(self) -> Iterator[None]:
        try:
            yield
        finally:
            files.delete_folder(files.join(self._path, _STAGING))  # With whatever a killed export left there.

    def write_bytes(self, name: str, data: bytes) -> None:
        self._digests[name] = digest_of(data)
        files.write_bytes(self._staged(name), data)

    @contextmanager
    def open_write(self, name: str) -> Iterator[BinaryIO]:
        with files.open_write(self._staged(name)) as file:
            yield file
            self._digests[name] = digest_of(file)

    def commit(self, teachers: list[str], photos: int, doubtful: int) -> None:
        """Move the new files into place, and delete the earlier ones. Any refusal comes before the first change."""
        self._check_shrink(photos, doubtful)
        names = list(self._digests | self._earlier.earlier_digests | self._earlier.digests)
        digests = map_ahead(lambda name: stored_digest(self._placed(name)), names, _AT_ONCE)
        present = {name: digest for name, digest in zip(names, digests, strict=True) if digest}
        ours = {name: digest for name, digest in present.items() if self._earlier.owns(name, digest)}
        due = [name for name, digest in self._digests.items() if present.get(name) != digest]
        for name in due:
            if name in present and name not in ours and not self._overwrite:
                raise InputError(
                    f"{self._placed(name)} is not ours, or has changed since it was exported, so nothing was replaced. "
                    "Move it, or use another folder, or `overwrite=True`."
                )
        # The record has both sets for now, so that after a kill the next export knows every file.
        record = ExportRecord(teachers=teachers, digests=self._digests, photos=photos, doubtful=doubtful)
        record.model_copy(update={"earlier_digests": ours}).save(self._record_path)
        # The metadata comes last, so that it never names a photo that is not there.
        _do_all(self._move_into_place, (name for name in due if name != METADATA))
        _do_all(self._move_into_place, (name for name in due if name == METADATA))
        _do_all(files.delete, map(self._placed, ours.keys() - self._digests.keys()))
        record.save(self._record_path)
        if edited := sorted(present.keys() - ours.keys() - self._digests.keys()):
            log.warning("kept %s changed since the last export, such as %s", counted(len(edited), "file"), edited[0])

    def _check_shrink(self, photos: int, doubtful: int) -> None:
        earlier = self._earlier.photos or 0
        withdrawn = max(0, doubtful - self._earlier.doubtful)  # That is meant, and their photos are not lost.
        if is_large_loss(earlier - photos - withdrawn, earlier) and not self._overwrite:
            raise InputError(
                f"The training set in {self._path} would shrink from {earlier:,} photos to {photos:,}, which looks "
                "like an unmounted folder or a narrower selection, so it was left as it is. "
                "Use another folder, or `overwrite=True` if that is meant."
            )

    def _move_into_place(self, name: str) -> None:
        files.move(self._staged(name), self._placed(name))

    def _placed(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{self._record_path} is damaged: it names {name}, which is outside its folder.")
        return files.join(self._path, name)

    def _staged(self, name: str) -> str:
        """With a suffix that no loader takes for a photo's or a shard's."""
        return files.join(self._path, _STAGING, f"{name}.part")


def _do_all(action: Callable[[str], None], names: Iterable[str]) -> None:
    for _ in map_ahead(action, names, _AT_ONCE):
        pass


def _list_files(folder: str) -> ExportRecord:
    """The record of a set that has no list of its files: our shards from the first on, and what the metadata names."""
    names: list[str] = []
    photos = 0
    while in_shard := _photos_in_our_shard(files.join(folder, f"{len(names):06d}.tar")):
        names.append(f"{len(names):06d}.tar")
        photos += in_shard
    if listed := _photos_in_our_metadata(files.join(folder, METADATA)):
        names += [*listed, METADATA]
    found = map_ahead(lambda name: stored_digest(files.join(folder, name)), names, _AT_ONCE)
    digests = {name: digest for name, digest in zip(names, found, strict=True) if digest}
    return ExportRecord(digests=digests, photos=photos + len(listed))


def _photos_in_our_shard(path: str) -> int:
    if not files.stat(path):
        return 0
    try:
        with files.open_read(path) as file, tarfile.open(fileobj=file, mode="r|") as shard:
            members = shard.getnames()
    except tarfile.TarError:
        return 0
    return len(members) // 3 if all(map(_MEMBER.fullmatch, members)) else 0


def _photos_in_our_metadata(path: str) -> list[str]:
    if not files.stat(path):
        return []
    try:
        with files.open_read(path) as file:
            names = [json.loads(line)["file_name"] for line in file]
        return names if all(map(_PHOTO.fullmatch, names)) else []
    except (ValueError, KeyError, TypeError):  # We wrote no such line.
        return []
