"""An output's search index, which follows its rows part by part.

It lies in this machine's cache. So a search writes nothing to the output, and works beside a running job.
"""

import fcntl
import functools
import resource
import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ray_caption.artifacts.caption_output import EMBEDDING, model_column_names, model_copy_folder, open_output
from ray_caption.artifacts.corrections import CaptionTable
from ray_caption.artifacts.journal import JOURNAL_FOLDER
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.errors import InputError, TemporaryError
from ray_caption.exports.selection import keyword_columns
from ray_caption.progress import meter
from ray_caption.retrieval.texts import ROW_BITS, Texts
from ray_caption.retrieval.vectors import PartVectors, Vectors, embeddings_of
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.local_cache import cache_folder

if TYPE_CHECKING:
    from ray_caption.retrieval.shortlist import Shortlist

_LAYOUT = 2
"""Raise it when the index's files change, and every index is built anew."""
_MOST_SCANNED = 50_000
_OTHER_OPEN_FILES = 1024
_KEPT_SECONDS = 30 * 24 * 3600
_DATABASE = "texts.sqlite"


class _State(NamedTuple):
    """It differs once a row, a correction or the recipe has changed."""

    own_files: tuple[FileInfo, ...]
    journal_files: tuple[str, ...]


@contextmanager
def open_index(output: files.PathLike) -> Iterator["Index"]:
    """Up to date with the output. One thread of one process has it at a time."""
    folder = files.resolve(output)
    if files.stat(files.join(folder, RECIPE_FILE)) is None:
        open_output(output)  # It says what is wrong.
    cache = cache_folder().absolute() / "search" / fingerprint(folder, _LAYOUT)
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the captions.
        lock = (cache / "lock").open("w")
    except OSError as error:
        raise InputError(f"The index cannot be kept in {cache}: {error.strerror}. Set RAY_CAPTION_CACHE.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        own_files = tuple(info for info in files.walk(folder, lambda path, error: None, depth=0) if _matters(info))
        state = _State(own_files, tuple(files.list_names(files.join(folder, JOURNAL_FOLDER))))
        if not (cache / _DATABASE).exists():  # Someone may have deleted it under this process.
            _load.cache_clear()
        try:
            yield _load(folder, cache, state)
        except (sqlite3.DatabaseError, _DamagedError) as error:
            _load.cache_clear()
            shutil.rmtree(cache)
            raise TemporaryError(f"The index in {cache} failed ({error}), and was deleted. Search again.") from None


def _matters(info: FileInfo) -> bool:
    return info.path.endswith((".parquet", RECIPE_FILE))


def _space_of(recipe: Recipe) -> str:
    """A hash of what decides which rows' vectors can be compared."""
    return fingerprint(recipe.model_id, recipe.embedding, recipe.stale_before)


class _DamagedError(Exception):
    pass


class Index:
    """The rows that have a caption. `vectors` is None if none of them has an embedding."""

    def __init__(self, output: str, cache: Path, state: _State) -> None:
        table, self.recipe = open_output(output)
        self.model_folder = model_copy_folder(output, self.recipe.models[0])
        self.texts, self._cache = Texts(cache / _DATABASE), cache
        self._space = _space_of(self.recipe)
        self._update(table, state)
        parts = self.texts.parts()
        self.rows = sum(part.rows for part in parts)
        parts = [part for part in parts if part.vectors]
        self._first_ids = np.array([part.number << ROW_BITS for part in parts], np.int64)
        _allow_open_files(len(parts))
        with _reading():
            self.vectors = Vectors([PartVectors.load(cache, part.name) for part in parts]) if parts else None
        # The quantiser is fitted again when the output has doubled, or was overwritten.
        self._quantiser = fingerprint(self._space, len(self.vectors or ()).bit_length(), table.parts()[:1])
        self._delete_unused({part.name for part in parts})

    @functools.cached_property
    def shortlist(self) -> "Shortlist | None":
        """None if all vectors are to be scanned. On macOS, FAISS and torch cannot share a process."""
        if self.vectors is None or len(self.vectors) <= _MOST_SCANNED or sys.platform == "darwin":
            return None
        from ray_caption.retrieval.shortlist import Shortlist

        with _reading():
            return Shortlist(self._cache, self._quantiser, self.vectors)

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        """From vectors' places to their rows' ids."""
        assert self.vectors is not None
        parts = np.searchsorted(self.vectors.starts, places, side="right") - 1
        return self._first_ids[parts] + places - self.vectors.starts[parts]

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        """The way back, for those of the rows that have a vector."""
        assert self.vectors is not None
        parts = np.searchsorted(self._first_ids, ids, side="right") - 1
        places = self.vectors.starts[parts] + ids - self._first_ids[parts]
        return places[(parts >= 0) & (places < self.vectors.starts[parts + 1])]

    def _update(self, table: CaptionTable, state: _State) -> None:
        parts = set(table.parts())
        wanted = {fingerprint(self._space, *info): info.path for info in state.own_files if info.path in parts}
        self.texts.drop_parts(part.number for part in self.texts.parts() if part.name not in wanted)
        self.texts.drop_corrected_parts({uri: entry.time for uri, entry in table.corrections.items()})
        indexed = {part.name for part in self.texts.parts()}
        missing = [name for name in wanted if name not in indexed]
        with meter("Indexing", len(missing), "parts") as shown:
            for name in missing:
                self._add_part(table, wanted[name], name)
                shown.update(shown.done + 1)

    def _add_part(self, table: CaptionTable, path: str, name: str) -> None:
        columns = ["uri", "run_id", *table.affected_columns, *keyword_columns(table.schema)]
        embedding = model_column_names(table.schema).get(EMBEDDING.name)
        try:
            rows = table.read_part(path, [*columns, embedding] if embedding else columns)
        except FileNotFoundError:  # A running job has removed it.
            return
        if _space_of(Recipe.load(files.join(table.folder, RECIPE_FILE))) != self._space:
            raise TemporaryError(f"A job has just changed the model or the settings of {table.folder}. Try again.")
        uncaptioned = rows["uri"].filter(rows["caption"].is_null()).to_pylist()  # A person may caption them later.
        rows = rows.filter(rows["caption"].is_valid())
        places, vectors = embeddings_of(rows, self.recipe)
        if len(places):
            PartVectors.save(self._cache, name, vectors)
        order = np.concatenate([places, np.setdiff1d(np.arange(len(rows)), places)])
        self.texts.add_part(name, rows.select(columns).take(order), len(places), uncaptioned)

    def _delete_unused(self, parts: set[str]) -> None:
        """This index's files for earlier parts and quantisers, and the indexes of outputs that nobody searches."""
        for path in self._cache.glob("*.npy"):
            owner, kind, _ = path.name.split(".")
            if owner != self._quantiser and not (owner in parts and kind in ("range", "steps", self._quantiser)):
                path.unlink()
        for lock in self._cache.parent.glob("*/lock"):
            with suppress(OSError):
                if lock.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    shutil.rmtree(lock.parent)


def _allow_open_files(parts: int) -> None:
    """Each part's map holds a file open, and the usual limit of 1,024 would stop at ten million rows."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * parts + _OTHER_OPEN_FILES  # The index before this one is still open.
    if allowed != resource.RLIM_INFINITY and allowed < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most)
        )


_load = functools.lru_cache(maxsize=1)(Index)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, EOFError) as error:
        raise _DamagedError(error) from None
