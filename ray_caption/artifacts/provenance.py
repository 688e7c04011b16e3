"""What went into each row, as far as its columns do not tell: which local file, with what content, and which topics.

Each part has a file of notes in `_provenance/`. A row without a note, as from an earlier release, counts as unchanged.
The notes are written before their part. So a note with a later `run_id` than its row shows a kill between the two.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.errors import DamagedFileError
from ray_caption.sources.containers.index import content_version
from ray_caption.sources.uris import parse_uri
from ray_caption.storage import files
from ray_caption.storage.tables import CHECKSUM, STAMP, PartTable, conform, read_parquet, write_parquet
from ray_caption.storage.threads import map_ahead

GIVEN_TOPICS = "_given_topics"
NOTED = pa.schema([(STAMP, pa.int64()), (CHECKSUM, pa.string()), (GIVEN_TOPICS, pa.string())])
_NOTES = pa.schema([("uri", pa.string()), ("run_id", pa.string()), *NOTED])
_SWAP = "_swap-"
_READS_AT_ONCE = 8


def notes_folder(table_folder: str) -> str:
    return files.join(table_folder, "_provenance")


def notes_path(part: str) -> str:
    return files.join(notes_folder(files.parent(part)), files.name(part).removeprefix("part-"))


def _stored_notes(part: str) -> pa.Table:
    with suppress(FileNotFoundError, DamagedFileError):  # The next run takes new notes.
        return conform(read_parquet(notes_path(part)), _NOTES)
    return _NOTES.empty_table()


def read_notes(part: str, uris: pa.ChunkedArray) -> pa.Table:
    """A note for each `uri`, all null where there is none."""
    notes = _stored_notes(part)
    if notes["uri"].equals(uris):
        return notes
    return notes.take(pc.index_in(uris, value_set=notes["uri"].combine_chunks()))


def rows_with_notes(table: PartTable) -> Iterator[pa.Table]:
    """Each part, with the stamp and checksum of the files that its rows were made from."""
    for part in table.parts():
        rows = table.read_part(part)
        notes = read_notes(part, rows["uri"])
        is_ahead = pc.greater(notes["run_id"], rows["run_id"]).fill_null(False)
        for name in (STAMP, CHECKSUM):
            rows = rows.append_column(name, pc.if_else(is_ahead, None, notes[name]))
        yield rows


def note_swap(table_folder: str, run_id: str) -> None:
    """This run has found other content in a file of the same size and time, which its row's version cannot show."""
    files.write_bytes(files.join(notes_folder(table_folder), _SWAP + run_id), b"")


def runs_with_swaps(table_folder: str) -> list[str]:
    return [name.removeprefix(_SWAP) for name in files.list_names(notes_folder(table_folder)) if name.startswith(_SWAP)]


def save_notes(part: str, rows: pa.Table) -> None:
    """Add or replace the notes on some rows of a part. An object store's photos need none, as ETags follow content."""
    notes = conform(rows, _NOTES)
    if any(notes[name].null_count < len(notes) for name in NOTED.names):
        write_parquet(notes_path(part), pa.concat_tables([without_uris(_stored_notes(part), notes["uri"]), notes]))


def forget_notes(part: str, uris: pa.Array) -> None:
    stored = _stored_notes(part)
    kept = without_uris(stored, uris)
    if len(kept):
        write_parquet(notes_path(part), kept)
    elif len(stored):
        files.delete(notes_path(part))


def without_uris(rows: pa.Table, uris: pa.Array) -> pa.Table:
    return rows.filter(pc.invert(pc.is_in(rows["uri"], value_set=uris)))


def checksums(uris: Sequence[str], stamps: Sequence[int | None]) -> Iterator[str | None]:
    """Of local files. None for one without a stamp, one that has changed since its stamp, or one that is unreadable."""

    def checksum(file: tuple[str, int | None]) -> str | None:
        uri, stamp = file
        if stamp is not None:
            with suppress(OSError):
                data, info = files.read(parse_uri(uri).path)
                return content_version(data) if info.stamp == stamp else None
        return None

    return map_ahead(checksum, zip(uris, stamps, strict=True), _READS_AT_ONCE)
