"""The record of a search, `search.json`. A search resumes from it alone, so Ray Tune's own state is disposable."""

from typing import Any, Literal

from pydantic import BaseModel

from ray_caption.artifacts import migrations
from ray_caption.storage.documents import Document

State = Literal["unfinished", "finished", "stopped", "failed"]
Kind = Literal["choice", "grid", "uniform", "log_uniform", "integer"]


class Range(BaseModel):
    """The values that one setting may take in a search."""

    kind: Kind
    values: list[Any]
    """Every value of a choice or a grid; else the lowest and the highest."""

    @property
    def is_listed(self) -> bool:
        return self.kind in ("choice", "grid")


Space = dict[str, Range]


class Progress(BaseModel):
    """What a trial tells of itself."""

    curve: list[float] = []
    """Validation CIDEr after each epoch, through all phases."""
    model: str | None = None
    """The folder of its best model, within the search's."""
    state: State = "unfinished"
    error: str | None = None

    @property
    def score(self) -> float | None:
        return max(self.curve, default=None)


class Trial(Progress):
    """One choice of values, and how its training went."""

    number: int
    """From 1."""
    values: dict[str, Any]


class Search(Document):
    """The whole state of a search."""

    MIGRATIONS = migrations.SEARCH

    data: str
    """A fingerprint of the captions, vocabulary, grids and topics."""
    fixed: dict[str, Any]
    """The settings that all trials share, with dotted keys."""
    chosen: list[str] = []  # noqa: RUF012
    """Those of them that someone gave. The search keeps the others, even if their defaults change."""
    space: Space
    seconds: float = 0
    finished: bool = False
    """Its budget is spent."""
    trials: list[Trial] = []  # noqa: RUF012 - pydantic copies defaults

    def ranked(self) -> list[Trial]:
        """Best first. Failed trials come last, however well they began."""
        return sorted(self.trials, key=lambda t: (t.state == "failed" or not t.curve, -(t.score or 0), t.number))

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.curve and trial.state != "failed"), None)

    @property
    def epochs(self) -> int:
        return sum(len(trial.curve) for trial in self.trials)
