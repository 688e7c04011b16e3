"""A file of text or XMP for each image. Only our own text is updated or withdrawn, and never a person's."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, Protocol

import pyarrow as pa

from ray_caption.artifacts.export_record import SIDECARS_FILE, ExportRecord, digest_of
from ray_caption.exports.selection import DOUBTFUL, is_large_loss, sure_keywords
from ray_caption.exports.sidecar_places import Place, SidecarLayout
from ray_caption.exports.xmp import has_only_our_fields, merge_xmp
from ray_caption.progress import counted, log
from ray_caption.sources.containers.index import content_version
from ray_caption.sources.folders import Skipped
from ray_caption.sources.listing import look_up
from ray_caption.sources.uris import parse_uri
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.tables import CHECKSUM, STAMP, ErrorKind
from ray_caption.text.tokens import sentence_case

SIDECARS = ("sidecar", "xmp")
_WARNINGS = {
    "kept": ("file", "kept the other text in {count}, such as {example}; `overwrite=True` replaces it"),
    "unreadable": ("file", "left {count} alone that cannot be read as XMP, such as {example}"),
    "homeless": (
        "image",
        "wrote no sidecar for {count} in a container or at a URL, such as {example}; that needs `dest`",
    ),
    "gone": ("image", "wrote no sidecar for {count} no longer there, such as {example}"),
    "changed": ("image", "left out {count} changed since captioning, such as {example}; run caption again"),
    "withdrawn": ("file", "withdrew our earlier caption from {count}, such as {example}"),
}
_UNFIT_PHOTO = (ErrorKind.CORRUPT, ErrorKind.DECODER_CRASHED, ErrorKind.REFUSED, ErrorKind.NO_CAPTION)
"""The photo was read and got no caption, so an earlier one is withdrawn. Other errors leave a sidecar as it is."""


class _Row(NamedTuple):
    uri: str
    version: str | None
    stamp: int | None
    checksum: str | None
    caption: str | None
    is_withheld: bool
    """Its caption is not to be written, and our earlier one is to go."""
    keywords: list[str]


class _Kind(Protocol):
    """A format of sidecar."""

    def open_folders(self, folders: Iterable[str], pool: ThreadPoolExecutor) -> None:
        """Called before any sidecar in them is updated."""

    def update(self, place: Place, row: _Row) -> tuple[str, str]:
        """Returns what became of the caption, and the sidecar's path."""

    def close(self) -> None: ...


class _TextSidecars:
    """`1.txt` for `1.jpg`. Text has no room for a mark, so a record in the folder tells which files are ours."""

    def __init__(self, dest: str | None, teachers: list[str], overwrite: bool) -> None:
        self._dest, self._teachers, self._overwrite = dest, teachers, overwrite
        self._records: dict[str, ExportRecord] = {}
        self._unsaved: set[str] = set()

    def open_folders(self, folders: Iterable[str], pool: ThreadPoolExecutor) -> None:
        new = list({self._dest or folder for folder in folders} - self._records.keys())
        found = pool.map(ExportRecord.find, [files.join(folder, SIDECARS_FILE) for folder in new])
        self._records |= {folder: record or ExportRecord() for folder, record in zip(new, found, strict=True)}

    def update(self, place: Place, row: _Row) -> tuple[str, str]:
        path = (place.short or place.long) + ".txt"
        folder = self._dest or files.parent(path)
        record, name = self._records[folder], path.removeprefix(folder).lstrip("/")
        name = name.encode(errors="backslashreplace").decode()  # The record is UTF-8, and a file's name need not be.
        existing = _read(path)
        # A file that has the output's own caption is ours too. A release left no record, and neither does a kill.
        is_ours = not existing or record.owns(name, digest_of(existing)) or _says(existing, row.caption)
        if not is_ours and (row.is_withheld or not self._overwrite):
            return "absent" if row.is_withheld else "kept", path
        content = b"" if row.is_withheld else f"{row.caption}\n".encode()
        _replace(path, existing, content)
        if record.digests.get(name) != (digest_of(content) if content else None):
            self._unsaved.add(folder)
            if content:
                record.digests[name] = digest_of(content)
            else:
                del record.digests[name]
        return "written" if content else "withdrawn" if existing else "absent", path

    def close(self) -> None:
        for folder in self._unsaved:
            record = self._records[folder]
            record.teachers = sorted({*record.teachers, *self._teachers}) if record.digests else []
            record.save(files.join(folder, SIDECARS_FILE))


def _says(text: bytes, caption: str | None) -> bool:
    """Whether it is the caption as we write it, with or without sentence case."""
    if not caption or not text.endswith(b"\n"):
        return False
    return sentence_case(text[:-1].decode(errors="replace")) == sentence_case(caption)


class _XmpSidecars:
    """`1.jpg.xmp` for `1.jpg`, unless a person has a sidecar under another name. A second one would hide theirs."""

    def __init__(self, short_names: bool, overwrite: bool) -> None:
        self._short_names, self._overwrite = short_names, overwrite
        self._existing: dict[str, dict[str, list[str]]] = {}
        """For each folder, its sidecars by their names without case."""

    def open_folders(self, folders: Iterable[str], pool: ThreadPoolExecutor) -> None:
        new = list(set(folders) - self._existing.keys())
        for folder, names in zip(new, pool.map(files.list_names, new), strict=True):
            self._existing[folder] = {}
            for name in names:
                if files.suffix(name) == ".xmp":
                    self._existing[folder].setdefault(name.casefold(), []).append(files.join(folder, name))

    def update(self, place: Place, row: _Row) -> tuple[str, str]:
        usual = ((self._short_names and place.short) or place.long) + ".xmp"
        paths = [*self._find(place.long, any_case=not place.has_case_twin), *self._find(place.short)]
        contents = {path: _read(path) for path in paths}
        theirs = [path for path, content in contents.items() if not has_only_our_fields(content)]
        targets = theirs or [usual, *contents]
        if self._short_names and place.short and not set(theirs) & set(self._find(place.short)):
            targets.append(usual)  # It was asked for, and hides nothing.
        # Two photos cannot share `1.xmp`. Each gets a copy of it, so that what a person put there stays in sight.
        shared = [] if contents or place.short else self._find(place.stem)
        start = next((each for each in map(_read, shared) if merge_xmp(each, None, [], False)[1] != "unreadable"), b"")
        caption, outcomes = None if row.is_withheld else row.caption, []
        for path in dict.fromkeys(targets):
            existing = contents[path] if path in contents else _read(path)
            merged, outcome = merge_xmp(existing or start, caption, row.keywords, self._overwrite)
            if existing or caption or row.keywords:
                _replace(path, existing, merged)
            outcomes.append((outcome, path))
        for path in contents.keys() - set(targets):  # It is all ours, and it hides a person's.
            _replace(path, contents[path], b"")
        return next((each for each in outcomes if each[0] not in ("written", "absent")), outcomes[0])

    def _find(self, stem: str | None, any_case: bool = True) -> list[str]:
        if stem is None:
            return []
        paths = self._existing[files.parent(stem)].get(f"{files.name(stem)}.xmp".casefold(), [])
        return [path for path in paths if any_case or path.startswith(stem)]

    def close(self) -> None:
        """Each file is its own record, so nothing is left to save."""


def _read(path: str) -> bytes:
    return files.read_bytes(path) if files.stat(path) else b""


def _replace(path: str, existing: bytes, content: bytes) -> None:
    """A file with nothing left in it is deleted. A link stays a link."""
    if content == existing:
        return
    real_path = files.follow_link(path)
    if content or files.resolve(path) != real_path:
        files.write_bytes(real_path, content)
    else:
        files.delete(path)


def write_sidecars(
    format: str,
    parts: Iterable[pa.Table],
    layout: SidecarLayout,
    teachers: list[str],
    short_names: bool,
    overwrite: bool,
) -> int:
    """Bring the sidecars of these rows up to date. Returns how many captions are in place."""
    kind: _Kind
    kind = _XmpSidecars(short_names, overwrite) if format == "xmp" else _TextSidecars(layout.dest, teachers, overwrite)
    outcomes, changed, total = Skipped(), list[_Row](), 0

    def update(row: _Row, place: Place) -> tuple[str, str]:
        (photo,) = look_up([row.uri])
        if photo is None and not layout.dest:
            return "gone" if row.caption else "absent", place.long
        if photo and _has_changed(photo, row):
            changed.append(row._replace(is_withheld=True, keywords=[]))
            return "changed", photo.path
        return kind.update(place, row)

    try:
        with ThreadPoolExecutor(16) as pool:
            for part in parts:
                rows = []
                for row in _rows(part):
                    if layout.dest or parse_uri(row.uri).kind == "file":
                        rows.append(row)
                    elif row.caption:
                        outcomes.add("homeless", row.uri)
                places, total = [layout.place(row.uri) for row in rows], total + len(rows)
                kind.open_folders((files.parent(place.long) for place in places), pool)
                for outcome, path in pool.map(update, rows, places):
                    outcomes.add(outcome, path)
            # So many changed photos are more likely a tree that was restored or tagged, whose sidecars are still right.
            if not is_large_loss(len(changed), total):
                for outcome, path in pool.map(lambda row: kind.update(layout.place(row.uri), row), changed):
                    outcomes.add(outcome, path)
    finally:
        kind.close()
    for outcome, example in outcomes.examples.items():
        if outcome in _WARNINGS:
            noun, warning = _WARNINGS[outcome]
            log.warning("%s", warning.format(count=counted(outcomes.counts[outcome], noun), example=example))
    return outcomes.counts["written"]


def _has_changed(photo: FileInfo, row: _Row) -> bool:
    """As `caption` judges it: a local file that is not the very one that was captioned is read."""
    if row.checksum and (photo.version, photo.stamp) != (row.version, row.stamp):
        with suppress(OSError):
            return content_version(files.read_bytes(photo.path)) != row.checksum
    return bool(row.version) and photo.version != row.version


def _rows(part: pa.Table) -> Iterable[_Row]:
    names = ["uri", "source_version", STAMP, CHECKSUM, "caption", "error_kind", DOUBTFUL]
    for row, keywords in zip(part.select(names).to_pylist(), sure_keywords(part).to_pylist(), strict=True):
        uri, version, stamp, checksum, caption, error, is_doubtful = row.values()
        if caption is not None or error in _UNFIT_PHOTO:
            yield _Row(uri, version, stamp, checksum, caption, is_doubtful or caption is None, keywords)
