"""The hidden record that an export leaves beside what it wrote.

A later export replaces or deletes a file only if the record has it with the content that it has now. The record also
tells `prepare` that the captions are model-labelled.
"""

import hashlib
import io
from typing import Any, BinaryIO, cast

from ray_caption.artifacts import migrations
from ray_caption.sources.text_tables import open_table
from ray_caption.storage import files
from ray_caption.storage.documents import Document, fingerprint

TRAINING_SET_FILE = ".ray-caption.json"
"""Readers of a training set pass over a hidden file."""
SIDECARS_FILE = ".ray-caption-sidecars.json"
_MAX_NAME_BYTES = 200
_HASH, _DIGEST_LENGTH = "sha256", 16


class ExportRecord(Document):
    """The files that an export wrote, by their paths from the record's folder."""

    MIGRATIONS = migrations.EXPORT

    teachers: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    """The models that wrote the captions."""
    digests: dict[str, str] = {}  # noqa: RUF012
    earlier_digests: dict[str, str] = {}  # noqa: RUF012
    """The files that it was replacing. After a kill, they may still be there."""
    photos: int | None = 0
    """In a training set. None if the export that made it did not list its files."""
    doubtful: int = 0
    """The captions that a training set left out as doubtful."""

    def owns(self, name: str, digest: str) -> bool:
        return digest in (self.digests.get(name), self.earlier_digests.get(name))


def digest_of(content: bytes | BinaryIO) -> str:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    file.seek(0)
    return hashlib.file_digest(cast(io.BufferedReader, file), _HASH).hexdigest()[:_DIGEST_LENGTH]


class DigestingWriter(io.RawIOBase):
    """Writes to a file, and takes its `digest_of` on the way, which saves reading a large export again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash = file, hashlib.new(_HASH)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._hash.update(data)
        return self._file.write(data)

    def digest(self) -> str:
        return self._hash.hexdigest()[:_DIGEST_LENGTH]


def stored_digest(path: str) -> str | None:
    """None if there is no such file."""
    if not files.stat(path):
        return None
    with files.open_read(path) as file:
        return digest_of(file)


def record_path(exported_file: str) -> str:
    """Where an export of one file has its record."""
    name = files.name(exported_file)
    fits = len(name.encode(errors="replace")) <= _MAX_NAME_BYTES
    return files.join(files.parent(exported_file), f".{name if fits else fingerprint(name)}{TRAINING_SET_FILE}")


def exported_teachers(dataset: str) -> list[str]:
    """The models behind a folder, a shard or a table that was exported, even if some captions were edited since."""
    is_file = files.stat(dataset) is not None
    record = ExportRecord.find(record_path(dataset) if is_file else files.join(dataset, SIDECARS_FILE))
    record = record or ExportRecord.find(files.join(files.parent(dataset) if is_file else dataset, TRAINING_SET_FILE))
    if record:
        return record.teachers
    # A spreadsheet that was saved under another name has left its record behind, but it still has our columns.
    if is_file and files.suffix(dataset) in (".csv", ".tsv"):
        with open_table(dataset) as table:
            if table.find_header(lambda names: {"model_id", "run_id"} <= set(names) or "caption_model_id" in names):
                return [f"the models named in {files.name(dataset)}"]
    return []
