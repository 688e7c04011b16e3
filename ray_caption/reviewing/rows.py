"""An output's rows in memory, kept in step with a job that may be writing them."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.caption_output import open_output, with_corrections, with_origin
from ray_caption.artifacts.corrections import (
    PHOTO_CHANGED,
    as_the_model_wrote,
    is_by_person,
    model_column_names,
)
from ray_caption.artifacts.journal import Journal
from ray_caption.artifacts.recipe import RECIPE_FILE
from ray_caption.datasets.corpus import hash_fraction
from ray_caption.sources.uris import image_name
from ray_caption.storage import files
from ray_caption.storage.filesystem import FileInfo
from ray_caption.storage.tables import conform

_TEXTS = ("uri", "source_version", "caption")
_OTHERS = {"confidence": pa.float32(), "rank": pa.float64(), "was_flagged": pa.bool_()}
_KEPT = pa.schema(dict.fromkeys(_TEXTS, pa.string()) | _OTHERS)


def rank_of(uri: str) -> float:
    """A photo's place in the sample's order. It has nothing to do with the photo, so any first few are uniform."""
    return hash_fraction(uri, "review")


class Rows:
    """Each row has a `place`, which holds until the next `refresh`. The arrays have the model's values."""

    def __init__(self, output: files.PathLike) -> None:
        self.folder = files.resolve(output)
        self.journal = Journal(self.folder)
        self.table, self.recipe = open_output(output, self.journal)
        self._parts: dict[FileInfo, pa.Table] = {}
        self._listed: list[FileInfo] = []
        self.refresh()

    def refresh(self) -> None:
        """Only the parts that have changed are read again."""
        self.journal.refresh()
        found = files.walk(self.folder, lambda path, error: None, depth=0)  # A job's temporary files come and go.
        listed = [info for info in found if info.path.endswith((".parquet", RECIPE_FILE))]
        if listed != self._listed:
            self._load(listed)
        self.take_in_corrections()

    def take_in_corrections(self) -> None:
        self.table = with_origin(with_corrections(self.table, self.journal))

    def _load(self, listed: list[FileInfo]) -> None:
        self.table, self.recipe = open_output(self.folder, self.journal)
        paths, parts = set(self.table.parts()), {}
        for info in listed:
            with suppress(FileNotFoundError):  # A job has just removed it.
                if info.path in paths:
                    parts[info] = self._parts[info] if info in self._parts else self._read(info.path)
        self._parts, self._listed = parts, listed
        self._starts = np.cumsum([0, *map(len, parts.values())])
        rows = pa.concat_tables([_KEPT.empty_table(), *parts.values()])
        self.uris, self.captions, self._rows = rows["uri"], rows["caption"], rows
        self.has_caption = self.captions.is_valid().to_numpy()
        self.confidences = rows["confidence"].fill_null(np.nan).to_numpy()
        self.ranks, self.was_flagged = rows["rank"].to_numpy(), rows["was_flagged"].to_numpy()
        self.order = np.argsort(self.ranks)
        """The places, in the sample's order."""
        self._ordered_ranks = self.ranks[self.order]

    def _read(self, part: str) -> pa.Table:
        # With the columns of corrections in any case, as the first correction may be reaching this part right now.
        table = with_origin(self.table, every_column=True)
        rows = table.read_stored(part, ["uri", "source_version", *table.affected_columns])
        ranks = pa.array(map(rank_of, rows["uri"].to_pylist()), pa.float64())
        by_model = [as_the_model_wrote(rows, name) for name in ("caption", "confidence")]
        flags = rows[model_column_names(table.schema)[PHOTO_CHANGED.name]].fill_null(False)
        return pa.table([rows["uri"], rows["source_version"], *by_model, ranks, flags], schema=_KEPT)

    def place_of(self, uri: str) -> int | None:
        rank = rank_of(uri)
        start, end = (np.searchsorted(self._ordered_ranks, rank, side) for side in ("left", "right"))
        return next((int(place) for place in self.order[start:end] if self.uris[place].as_py() == uri), None)

    def corrected(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the rows that have a correction, and the time of each."""
        entries = [entry for entry in self.table.corrections.values() if entry.caption is not None]
        found = pc.index_in(self.uris, value_set=pa.array([entry.uri for entry in entries], pa.string()))
        times = np.array([entry.time for entry in entries], np.int64)
        return np.flatnonzero(found.is_valid().to_numpy()), times[found.drop_null().to_numpy()]

    def part_and_row(self, place: int) -> tuple[str, pa.Table]:
        part = list(self._parts)[int(np.searchsorted(self._starts, place, "right")) - 1]
        return part.path, self._rows.slice(place, 1)

    def card(self, place: int) -> dict[str, Any]:
        """What the page shows of one photo."""
        part, row = self.part_and_row(place)
        (by_model,) = row.to_pylist()
        row = row.select(_TEXTS)
        row = self.table.corrected(part, conform(row, self.table.schema))
        flag = model_column_names(row.schema).get(PHOTO_CHANGED.name)
        return {
            "uri": by_model["uri"],
            "name": image_name(by_model["uri"]).encode(errors="backslashreplace").decode(),
            "caption": row["caption"][0].as_py(),
            "model_caption": by_model["caption"],
            "confidence": by_model["confidence"],
            "is_corrected": bool(is_by_person(row)[0]),
            "photo_changed": bool(flag and row[flag][0].as_py()),
        }
