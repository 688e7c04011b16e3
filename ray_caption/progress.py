"""Messages and progress. Silent unless the `ray_caption` logger lets INFO through, as it does in a notebook."""

import functools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from ray_caption import notebook

if TYPE_CHECKING:  # A worker logs, but draws nothing, so rich is imported only for drawing.
    from rich.console import Console
    from rich.table import Table

log = logging.getLogger("ray_caption")

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 15, 0.5
_BURST_SECONDS = 2

if notebook.in_notebook() and log.level == logging.NOTSET and not log.hasHandlers():
    log.addHandler(logging.StreamHandler(sys.stdout))  # A notebook paints standard error red.
    log.setLevel(logging.INFO)


@functools.cache
def console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def upper_bound_note(applies: bool) -> str:
    return " [upper bound: ground-truth topics]" if applies else ""


def model_labelled_note(teachers: Sequence[str]) -> str:
    return " [against model-labelled captions]" if teachers else ""


class Meter:
    """Counts work, and describes how far it has come."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.done = 0
        self.note = "starting"
        self.poll: Callable[[], int] = lambda: 0
        """Asked before each display. For work that gets further between two updates."""
        self._first: tuple[float, int] | None = None
        self._first_ends = math.inf

    def update(self, done: int, note: str = "") -> None:
        self.done, self.note = done, note
        # Start-up would drag the rate down, so it is measured from the first results.
        # Workers that began together deliver those in a burst, which would drive it up.
        now = time.monotonic()
        self._first_ends = min(self._first_ends, now + _BURST_SECONDS)
        if now <= self._first_ends:
            self._first = (now, done)

    def update_of(self, done: int, total: int) -> None:
        self.total = total
        self.update(done)

    def rate(self) -> float | None:
        if self._first is None or self.done <= self._first[1]:
            return None
        return (self.done - self._first[1]) / max(time.monotonic() - self._first[0], 1e-6)

    def describe(self) -> str:
        if (polled := self.poll()) > self.done:
            self.update(polled, self.note if self.done else "")
        parts = [f"{self.done:,}{f'/{self.total:,}' if self.total else ''} {self.unit}"]
        rate = self.rate()
        if rate:
            parts.append(f"{rate:,.1f}/s")
            if self.total:
                parts.append(f"{timedelta(seconds=round((self.total - self.done) / rate))} left")
        return ", ".join([*parts, self.note] if self.note else parts)

    def __rich__(self) -> "Table":
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        line = Table.grid(padding=(0, 1))
        line.add_row(self.label, ProgressBar(self.total, self.done, width=24), self.describe())
        return line


@contextmanager
def meter(label: str, total: int | None, unit: str = "images") -> Iterator[Meter]:
    """One bar on a terminal or in a notebook; elsewhere a plain line now and then, also while nothing moves."""
    shown = Meter(label, total, unit)
    if not log.isEnabledFor(logging.INFO):
        yield shown
    elif notebook.in_notebook():
        with _notebook_bar(shown):
            yield shown
    elif console().is_terminal:
        from rich.live import Live

        with Live(shown, console=console(), transient=True, redirect_stdout=False):
            yield shown
    else:
        with _every(_SECONDS_BETWEEN_LINES, lambda: log.info("%s %s", shown.label, shown.describe())):
            yield shown


@contextmanager
def _notebook_bar(shown: Meter) -> Iterator[None]:
    output = notebook.live_output()

    def redraw() -> None:
        output(f"{shown.label} {shown.describe()}", shown.done, shown.total)

    with _every(_SECONDS_BETWEEN_REDRAWS, redraw):
        yield
    redraw()


@contextmanager
def _every(seconds: float, tell: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            tell()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
