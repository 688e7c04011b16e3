"""Two outputs' captions of one photo, shown so that nothing tells whose is which."""

import secrets
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.journal import Entry
from ray_caption.errors import InputError
from ray_caption.reviewing.estimates import share
from ray_caption.reviewing.rows import Rows
from ray_caption.text.tokens import sentence_case


class Comparison:
    """Of the models' captions, without corrections. Its verdicts are stored in the first output."""

    def __init__(self, ours: Rows, theirs: Rows) -> None:
        self._ours, self._theirs = ours, theirs
        self._paired: tuple[object, ...] = ()
        if ours.folder == theirs.folder:
            raise InputError(f"{ours.folder} cannot be compared with itself. Name another output in `against`.")
        self.refresh()
        if not self._shared:
            raise InputError(
                f"{ours.folder} and {theirs.folder} have captioned no photo in common. Caption the same paths in both."
            )

    def refresh(self) -> None:
        ours, theirs = self._ours, self._theirs
        theirs.refresh()
        if not self._paired or self._paired[0] is not ours.uris or self._paired[1] is not theirs.uris:
            self._paired = ours.uris, theirs.uris
            self._others = theirs.captions.take(pc.index_in(ours.uris, value_set=theirs.uris.combine_chunks()))
            differs = pc.not_equal(_plain(ours.captions), _plain(self._others))
            self._shared, self._differs = len(differs) - differs.null_count, differs.fill_null(False).to_numpy()

    def next_card(self) -> tuple[dict[str, Any] | None, int]:
        """And how many are left."""
        is_open = self._differs.copy()
        is_open[list(self._verdicts())] = False
        places = self._ours.order[is_open[self._ours.order]]
        if not len(places):
            return None, 0
        card, captions = self._ours.card(places[0]), self._shown(places[0])
        secrets.SystemRandom().shuffle(captions)
        return {"uri": card["uri"], "name": card["name"], "captions": captions}, len(places)

    def entry(self, place: int, shown: list[str], choice: str) -> Entry | None:
        """`choice` is first, second, tie or skip. None if the captions are no longer those that were shown."""
        ours, theirs = self._shown(place)
        if sorted(shown) != sorted([ours, theirs]):
            return None
        if choice in ("first", "second"):
            choice = "ours" if shown[choice == "second"] == ours else "theirs"
        uri, against = self._ours.uris[place].as_py(), self._theirs.folder
        return Entry("comparison", uri, ours, verdict=choice, against=against, other_caption=theirs)

    def report(self) -> dict[str, Any]:
        verdicts, differing = Counter(self._verdicts().values()), int(np.sum(self._differs))
        decided = verdicts["ours"] + verdicts["theirs"]
        wins = share(verdicts["ours"], decided, differing - verdicts["tie"])
        return {"shared": self._shared, "differing": differing, "wins": wins, "ties": verdicts["tie"]}

    def _shown(self, place: int) -> list[str]:
        """Capitals and full stops would give a model away."""
        return [sentence_case(each[place].as_py() or "") for each in (self._ours.captions, self._others)]

    def _verdicts(self) -> dict[int, str | None]:
        """By place, those on the captions that the outputs have now."""
        verdicts = {}
        for uri, entry in self._ours.journal.latest("comparison", self._theirs.folder).items():
            place = self._ours.place_of(uri)
            if place is not None and self._shown(place) == [entry.caption, entry.other_caption]:
                verdicts[place] = entry.verdict
        return verdicts


def _plain(captions: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_rtrim(pc.utf8_lower(captions), ". ")
