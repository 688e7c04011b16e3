"""Rows whose `uri` was spelled by release 1eeed85 get today's spelling, so that none is captioned again.

That release kept the fields that it did not know, hashed a token where today's rule drops it, and dropped
`x-oss-process` from a signed URL. Only the list tells which `uri` such a row has today.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.journal import Journal
from ray_caption.progress import counted, log
from ray_caption.sources.finding import Source
from ray_caption.sources.lists import read_list
from ray_caption.sources.uris import is_image_name
from ray_caption.sources.urls import MAY_HOLD_A_SECRET, url_uri
from ray_caption.storage import files
from ray_caption.storage.tables import PartTable, conform, read_parquet

ReadUris = Callable[[], Iterable[pa.ChunkedArray]]
_PROCESSING = "x-oss-process="


def respelled_urls(table: PartTable, sources: Sequence[Source]) -> dict[str, str | None]:
    """The new `uri` of each row that needs one. None for a row that is to go."""
    lists = [source for source in sources if source.kind == "list"]

    def read_stored() -> Iterator[pa.ChunkedArray]:
        return (part["uri"] for part in table.read(["uri"]))

    def read_listed() -> Iterator[pa.ChunkedArray]:
        return (batch["uri"] for each in lists for batch in read_list(each.path, image_column=each.image_column))

    if not lists or not any(_matching(read_stored, "^https?://")):
        return {}
    return _without_secrets(table, read_stored, read_listed) | _with_processing(read_stored, read_listed)


def with_new_uris(rows: pa.Table, new_uris: Mapping[str, str | None]) -> pa.Table:
    uris = pa.array([new_uris.get(uri, uri) for uri in rows["uri"].to_pylist()], pa.string())
    return rows.set_column(rows.column_names.index("uri"), "uri", uris).filter(uris.is_valid())


def respell_urls(table: PartTable, sources: Sequence[Source], confirm_lock: Callable[[], None]) -> None:
    """Each part is one atomic step, so this can be run again after a kill."""
    new_uris = respelled_urls(table, sources)
    if not new_uris:
        return
    journal = Journal(table.folder)
    for part in table.parts():
        rows = conform(read_parquet(part), table.schema)
        if not new_uris.keys().isdisjoint(rows["uri"].to_pylist()):
            moves = {uri: new for uri in rows["uri"].to_pylist() if (new := new_uris.get(uri))}
            rows = with_new_uris(rows, new_uris)
            confirm_lock()
            journal.respell(moves)  # First, since only a row with an old `uri` brings a killed run back here.
            if len(rows):
                table.write_part(part, rows)
            else:
                files.delete(part)
    log.info("Brought the URLs of %s up to today's rule for secrets", counted(len(new_uris), "row"))


def _without_secrets(table: PartTable, read_stored: ReadUris, read_listed: ReadUris) -> dict[str, str | None]:
    """The new `uri` of each row that needs one. None for a second row of one photo, under another signature."""
    changing = []
    for part in table.read(["uri", "error_kind", "run_id"]):
        for row in part.filter(pc.match_substring_regex(part["uri"], f"^https?://.*({MAY_HOLD_A_SECRET})")).to_pylist():
            uri = row["uri"]
            hashed = url_uri(uri, hash_tokens=True)
            # The hash of a token on a path that names an image is today's, and tells two photos apart.
            bare = url_uri(uri if is_image_name(uri.partition("?")[0]) else uri.replace("=hidden-", "=token-"))
            if not uri == hashed == bare:
                changing.append((row["error_kind"] is None, row["run_id"], uri, hashed, bare))
    spellings = {spelling for *_, hashed, bare in changing for spelling in (hashed, bare)}
    listed, taken = _among(read_listed, spellings), _among(read_stored, spellings)
    rows_of = Counter(bare for *_, bare in changing)
    new_uris: dict[str, str | None] = {}
    for *_, uri, hashed, bare in sorted(changing, reverse=True):  # Of one photo's rows, the latest caption goes on.
        # A row of another list must lose its secret now. That list will drop a token that tells no two photos apart.
        is_lone = uri != hashed and bare == url_uri(uri) and rows_of[bare] == 1
        new_uri = bare if hashed not in listed and (bare in listed or is_lone) and bare not in taken else hashed
        if new_uri != uri:
            new_uris[uri] = None if new_uri in taken else new_uri
            taken.add(new_uri)
    return new_uris


def _with_processing(read_stored: ReadUris, read_listed: ReadUris) -> dict[str, str | None]:
    """A row goes on only if the list has one form of its photo. Otherwise nobody knows which form it describes."""
    forms = defaultdict(set)
    for uri in _matching(read_listed, _PROCESSING):
        forms[re.sub(f"{_PROCESSING}[^&]*&?", "", uri).rstrip("?&")].add(uri)
    lone = {plain: uris.pop() for plain, uris in forms.items() if len(uris) == 1}
    listed, stored = _among(read_listed, lone), _among(read_stored, {*lone, *lone.values()})
    return {plain: uri for plain, uri in lone.items() if plain in stored and plain not in listed and uri not in stored}


def _matching(read: ReadUris, pattern: str) -> Iterator[str]:
    return (uri for uris in read() for uri in uris.filter(pc.match_substring_regex(uris, pattern)).to_pylist())


def _among(read: ReadUris, wanted: Collection[str]) -> set[str]:
    return {uri for uris in read() for uri in uris.to_pylist() if uri in wanted} if wanted else set()
