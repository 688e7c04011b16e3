"""What a reviewer can see and do. It keeps nothing of its own: each answer comes from the output and its journal."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from ray_caption.artifacts.correcting import corrections_of, write_into_parts
from ray_caption.artifacts.journal import Entry, Journal, Kind
from ray_caption.errors import InputError, RayCaptionError
from ray_caption.progress import log
from ray_caption.reviewing.comparison import Comparison
from ray_caption.reviewing.estimates import error_rates
from ray_caption.reviewing.rows import Rows
from ray_caption.storage import files

Card = dict[str, Any]
_CORRECTIONS_SHOWN = 48


class OutOfDateError(RayCaptionError):
    """The page acted on a caption that has changed since, in another tab or by a job."""

    def __init__(self, message: str, card: Card | None = None) -> None:
        super().__init__(message)
        self.card = card


class Session:
    """One output under review. Threads may share it."""

    def __init__(self, output: files.PathLike, against: files.PathLike | None) -> None:
        self._rows = Rows(output)
        self._comparison = Comparison(self._rows, Rows(against)) if against is not None else None
        self.folder, self.compares = self._rows.folder, against is not None
        self._mutex = threading.Lock()
        self._part_writer = ThreadPoolExecutor(1)
        self._left_to_a_job = False

    @contextmanager
    def _current(self) -> Iterator[Rows]:
        with self._mutex:
            self._rows.refresh()
            if self._comparison:
                self._comparison.refresh()
            yield self._rows

    def has_photo(self, uri: str) -> bool:
        with self._mutex:
            return self._rows.place_of(uri) is not None

    def next_in(self, queue: str) -> dict[str, Any]:
        """The first `card` of the sample, the doubtful captions or the comparison, and how many are `left`."""
        with self._current() as rows:
            if queue == "compare":
                card, left = self._compared().next_card()
                return {"card": card, "left": left}
            places = self._unsampled() if queue == "sample" else self._doubtful()
            return {"card": rows.card(places[0]) if len(places) else None, "left": len(places)}

    def cards(self, uris: list[str]) -> list[Card]:
        with self._current() as rows:
            return [rows.card(place) for place in map(rows.place_of, uris) if place is not None]

    def corrected(self) -> dict[str, Any]:
        """Those whose photos have changed come first, and then the latest."""
        with self._current() as rows:
            places, times = rows.corrected()
            shown = places[np.lexsort((-times, ~rows.was_flagged[places]))[:_CORRECTIONS_SHOWN]]
            return {"cards": list(map(rows.card, shown)), "total": len(places)}

    def judge(self, uri: str, caption: str, verdict: str, is_sampled: bool) -> None:
        """Of the model's caption. Only the sample's verdicts count towards the error rate."""
        with self._current() as rows:
            place = self._place(uri)
            if rows.captions[place].as_py() != caption:
                raise OutOfDateError("A job has captioned this photo again. Judge the new caption.", rows.card(place))
            kind: Kind = "judgement" if is_sampled else "dismissal"
            rows.journal.add([Entry(kind, uri, caption, verdict=verdict, rank=float(rows.ranks[place]))])

    def correct(self, uri: str, seen: str | None, caption: str | None) -> Card:
        """Replace the caption `seen`. None gives the photo the model's caption again."""
        with self._current() as rows:
            place = self._place(uri)
            card = rows.card(place)
            if card["caption"] not in (seen, caption):
                raise OutOfDateError("This caption was changed elsewhere. Repeat that to replace it.", card)
            part, row = rows.part_and_row(place)
            rows.journal.add(corrections_of(part, row, [caption]))
            self.write_parts([part])
            rows.take_in_corrections()
            return rows.card(place)

    def prefer(self, uri: str, captions: list[str], choice: str) -> None:
        with self._current() as rows:
            entry = self._compared().entry(self._place(uri), captions, choice)
            if entry is None:
                raise OutOfDateError("A job has captioned this photo again, so that choice does not count.")
            rows.journal.add([entry])

    def report(self, wanted: float) -> dict[str, Any]:
        if not 0 <= wanted <= 1:
            raise InputError(f"`error_rate` goes from 0 to 1, and {wanted} is outside that.")
        with self._current() as rows:
            sampled = self._verdicts("judgement")
            judged = {place: entry.verdict == "wrong" for place, entry in sampled.items() if entry.verdict != "skip"}
            everyone, is_wrong = rows.confidences[rows.has_caption], np.array(list(judged.values()), np.bool_)
            # Captions that were added or replaced belong in the sample as far along its order as the others are.
            reached = max((entry.rank or 0 for entry in sampled.values()), default=0)
            return error_rates(everyone, rows.confidences[list(judged)], is_wrong, wanted) | {
                "skipped": len(sampled) - len(judged),
                "owed": int((rows.ranks[self._unsampled()] < reached).sum()),
                "comparison": self._comparison.report() if self._comparison else None,
            }

    def write_parts(self, only: list[str] | None = None) -> None:
        """In the background, since the journal has the corrections already."""
        self._part_writer.submit(self._write_parts, only)

    def _write_parts(self, only: list[str] | None) -> None:
        try:
            self._left_to_a_job |= not write_into_parts(self.folder, Journal(self.folder), only)
        except (OSError, RayCaptionError) as error:
            log.warning("the corrections are saved, but the next run must write them into the parts: %s", error)

    def close(self) -> None:
        self._part_writer.shutdown()
        if self._left_to_a_job:  # That job may have been killed since.
            self._write_parts(None)

    def _compared(self) -> Comparison:
        if self._comparison is None:
            raise InputError("There is no other output to compare with. Name one in `against`.")
        return self._comparison

    def _place(self, uri: str) -> int:
        place = self._rows.place_of(uri)
        if place is None:
            raise OutOfDateError("The output no longer has this photo.")
        return place

    def _verdicts(self, kind: Kind) -> dict[int, Entry]:
        """By place, those on the captions that the model has there now."""
        rows = self._rows
        placed = ((rows.place_of(uri), entry) for uri, entry in rows.journal.latest(kind).items())
        return {at: entry for at, entry in placed if at is not None and rows.captions[at].as_py() == entry.caption}

    def _unsampled(self) -> np.ndarray:
        is_open = self._rows.has_caption.copy()
        is_open[list(self._verdicts("judgement"))] = False
        return self._rows.order[is_open[self._rows.order]]

    def _doubtful(self) -> np.ndarray:
        """Least confident first."""
        rows = self._rows
        is_open = rows.has_caption & (rows.confidences.astype(np.float64) < rows.recipe.min_confidence)
        is_open[list(self._verdicts("dismissal"))] = False
        is_open[rows.corrected()[0]] = False
        places = rows.order[is_open[rows.order]]
        return places[np.argsort(rows.confidences[places], kind="stable")]
