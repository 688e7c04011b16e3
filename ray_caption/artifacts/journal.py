"""What people have said of an output's captions: its corrections and judgements, in `_review/`.

Saving adds a file and changes none, so it needs no lock and works beside a running job. The latest entry on a thing
holds. No run deletes an entry, so a correction outlives its row.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import pyarrow as pa

from ray_caption.errors import DamagedFileError, TemporaryError
from ray_caption.storage import files
from ray_caption.storage.tables import conform, read_parquet, write_parquet
from ray_caption.storage.threads import map_ahead

Kind = Literal["correction", "judgement", "dismissal", "comparison"]
"""A judgement is of the uniform sample. A dismissal only takes a caption out of the queue of doubtful ones."""
JOURNAL_FOLDER = "_review"
_FILE_NAME = re.compile(r"[0-9a-f]{16}\.parquet")
_MOST_FILES, _READS_AT_ONCE, _TRIES = 32, 16, 5
_MOVED = "moved"


class Entry(NamedTuple):
    """One thing that a person said of one photo."""

    kind: Kind
    uri: str
    caption: str | None
    """A person's, or None to undo it. In the other kinds, the model's caption that was shown."""
    source_version: str | None = None
    checksum: str | None = None
    """With `source_version`, it tells which photo a correction is of."""
    after_run: str | None = None
    """The output's latest run when a correction was made."""
    verdict: str | None = None
    against: str | None = None
    """The other output of a comparison."""
    other_caption: str | None = None
    rank: float | None = None
    """Where the photo stood in the sample's order, from 0 to 1."""
    time: int = 0
    """Nanoseconds since 1970, and later than every entry that its writer had seen."""


_NUMBERS = {"rank": pa.float64(), "time": pa.int64()}
_SCHEMA = pa.schema([(name, _NUMBERS.get(name, pa.string())) for name in Entry._fields])


class Journal:
    """One output's entries. Each file is read once, and `refresh` finds those that others have added."""

    def __init__(self, output: str) -> None:
        self._folder = files.join(output, JOURNAL_FOLDER)
        self._files: dict[str, list[Entry]] = {}
        self.entries: list[Entry] = []
        """Oldest first."""
        self.refresh()

    def refresh(self) -> bool:
        """Returns whether there are new entries."""
        for _ in range(_TRIES):
            with suppress(FileNotFoundError):  # Another process has merged the files since they were listed.
                names = list(filter(_FILE_NAME.fullmatch, files.list_names(self._folder)))
                new = [name for name in names if name not in self._files]
                read = self._files | dict(zip(new, map_ahead(self._read, new, _READS_AT_ONCE), strict=True))
                self._files = {name: read[name] for name in names}
                return self._take_in(entry for name in new for entry in read[name])
        raise TemporaryError(f"{self._folder} keeps changing while it is read. Try again.")

    def latest(self, kind: Kind, against: str | None = None) -> dict[str, Entry]:
        """The entry that holds for each `uri`."""
        found = {entry.uri: entry for entry in self.entries if entry.kind == kind and entry.against == against}
        return {uri: entry for uri, entry in found.items() if entry.verdict != _MOVED}

    def add(self, entries: Iterable[Entry]) -> None:
        """They are stored when this returns, all or none."""
        self.refresh()
        now = max(time.time_ns(), self.entries[-1].time + 1 if self.entries else 0)
        new = [entry._replace(time=now) for entry in entries]
        if not new:
            return
        if len(self._files) < _MOST_FILES:
            self._write(new, [])
        else:
            self._write([*self._stored(), *new], list(self._files))
        self._take_in(new)

    def respell(self, new_uris: Mapping[str, str]) -> None:
        """Unlike a move, this leaves no trace of the old `uri`s, which may hold secrets."""
        self.refresh()
        if any(new_uris.get(entry.uri, entry.uri) != entry.uri for entry in self._stored()):
            respelled = [entry._replace(uri=new_uris.get(entry.uri, entry.uri)) for entry in self._stored()]
            self._write(respelled, list(self._files))
            self.entries = []
            self._take_in(respelled)

    @contextmanager
    def moving(self, new_uris: Mapping[str, str], new_versions: Mapping[tuple[str, str], str]) -> Iterator[None]:
        """Around the write that gives rows new `uri`s. After a kill, both places have the entries.

        `new_versions` is by the old `uri` and version, for photos that were copied and are still the same.
        """
        self.refresh()
        held = {(entry.kind, entry.uri, entry.against): entry for entry in self.entries}
        held = {key: entry for key, entry in held.items() if entry.verdict != _MOVED}
        old = [entry for entry in held.values() if new_uris.get(entry.uri, entry.uri) != entry.uri]
        copies = []
        for entry in old:  # Of two rows that become one, the later word holds.
            version = new_versions.get((entry.uri, entry.source_version or ""), entry.source_version)
            key = entry.kind, new_uris[entry.uri], entry.against
            if key not in held or held[key].time < entry.time:
                held[key] = entry._replace(uri=new_uris[entry.uri], source_version=version)
                copies.append(key)
        if copies:
            self.add(held[key] for key in dict.fromkeys(copies))
        yield
        targets = set(new_uris.values())
        if left := [entry for entry in old if entry.uri not in targets]:
            self.add(Entry(entry.kind, entry.uri, None, verdict=_MOVED, against=entry.against) for entry in left)

    def _stored(self) -> list[Entry]:
        return list(dict.fromkeys(entry for entries in self._files.values() for entry in entries))

    def _write(self, entries: list[Entry], replaced: list[str]) -> None:
        name = f"{secrets.token_hex(8)}.parquet"
        write_parquet(files.join(self._folder, name), pa.table(list(zip(*entries, strict=True)), schema=_SCHEMA))
        self._files[name] = entries
        for old in replaced:
            files.delete(files.join(self._folder, old))
            del self._files[old]

    def _take_in(self, entries: Iterable[Entry]) -> bool:
        """A merged file repeats entries."""
        new = set(entries)
        new = new and new.difference(self.entries)
        if new:
            self.entries = sorted([*self.entries, *new], key=lambda entry: (entry.time, entry.uri, entry.caption or ""))
        return bool(new)

    def _read(self, name: str) -> list[Entry]:
        try:
            rows = conform(read_parquet(files.join(self._folder, name)), _SCHEMA)
        except DamagedFileError as error:
            raise DamagedFileError(f"{error} It holds people's work. Restore it, or move it away to go on.") from None
        return list(map(Entry._make, zip(*(column.to_pylist() for column in rows.columns), strict=True)))
