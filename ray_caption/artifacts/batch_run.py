"""The record of each run of a batch job, which `status` reads. Resuming does not depend on it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, computed_field

from ray_caption.artifacts import migrations
from ray_caption.notebook import ShownAsTable
from ray_caption.storage import files
from ray_caption.storage.documents import Document
from ray_caption.storage.tables import PartTable

State = Literal["running", "finished", "incomplete", "stopped"]
_TIME = "%Y-%m-%dT%H:%M:%SZ"


class FallbackCounts(BaseModel, ShownAsTable):
    """What a run's fallback model did."""

    planned: int = 0
    succeeded: int = 0
    failures: dict[str, int] = {}
    """These images keep their first caption."""
    over_budget: int = 0
    """Doubtful captions that `max_fallback_share` left as they are."""
    images_per_second: float | None = None


class BatchRun(Document, ShownAsTable):
    """What one run of `caption` or `extract` did: its counts of images, and its rate."""

    MIGRATIONS = migrations.BATCH_RUN

    run_id: str
    state: State = "running"
    """`incomplete` means that it did all it could see, and part of its input could not be read."""
    listed: int = 0
    """Distinct images in the input."""
    planned: int = 0
    """Those that this run had to do."""
    still_listing: bool = False
    """The listing has not ended, so `listed` and `planned` count only the images found so far."""
    succeeded: int = 0
    doubtful: int = 0
    """Of those that succeeded, the captions below `min_confidence`."""
    failures: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults
    """The number of failed images of each `error_kind`."""
    failed_earlier: int = 0
    """Images that an earlier run failed on for a lasting reason, and this one left alone."""
    updated: int = 0
    """Rows that kept their captions, and took new values from their list."""
    unchecked: int = 0
    """Rows that were kept, though their photos could not be checked for changes."""
    unreadable: int = 0
    """Folders, links and containers that could not be listed."""
    skipped: int = 0
    """Files that are not images or are excluded, list rows without a path, and repeated names in a shard."""
    skipped_by_reason: dict[str, int] = {}  # noqa: RUF012
    vanished: int = 0
    """Rows whose image is no longer in the input."""
    pruned: int = 0
    images_per_second: float | None = None
    """Of the first model. That of the fallback is in its own counts."""
    input_tokens: int = 0
    """This and `output_tokens` are counted for hf: and openai: models."""
    output_tokens: int = 0
    fallback: FallbackCounts | None = None
    precision: str | None = None
    """That of the first model, once it has run."""
    partial: bool = False
    """Whether `limit` or a sample left out part of the input."""
    cause: str | None = None
    """Why it stopped or failed."""
    committed_at: str | None = None
    """This and the other times are in UTC, as in 2026-01-05T09:30:00Z."""
    ended_at: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def started_at(self) -> str:
        return datetime.strptime(self.run_id[7:], "%Y%m%dT%H%M%SZ").strftime(_TIME)

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    @property
    def left(self) -> int:
        passes: list[BatchRun | FallbackCounts] = [self, self.fallback] if self.fallback else [self]
        return sum(each.planned - each.succeeded - sum(each.failures.values()) for each in passes)

    @property
    def seconds_left(self) -> int | None:
        """Of the pass that is under way, at its rate so far."""
        rate = (self.fallback or self).images_per_second
        return round(self.left / rate) if rate and not self.still_listing else None

    def note_cause(self, error: BaseException) -> None:
        causes = {KeyboardInterrupt: "It was interrupted.", SystemExit: "It was told to end."}
        self.cause = causes.get(type(error)) or str(error) or type(error).__name__

    def save_in(self, folder: str) -> None:
        self.committed_at = datetime.now(UTC).strftime(_TIME)
        self.ended_at = None if self.state == "running" else self.committed_at
        self.save(files.join(folder, "_runs", f"{self.run_id}.json"))


def run_ids(folder: str) -> list[str]:
    return [name.removesuffix(".json") for name in files.list_names(f"{folder}/_runs") if name[:6].isdigit()]


def last_run(folder: str) -> BatchRun | None:
    ids = run_ids(folder)
    return BatchRun.load(files.join(folder, "_runs", f"{ids[-1]}.json")) if ids else None


def next_run_id(tables: Sequence[PartTable]) -> str:
    """Such as 000003-20260105T093000Z. The number leads, so ids sort in order whatever the clocks say."""
    earlier = [run_id for table in tables for run_id in run_ids(table.folder)]
    earlier += [files.name(part).removeprefix("part-") for table in tables for part in table.parts()]
    number = max((int(run_id[:6]) for run_id in earlier), default=0) + 1
    return f"{number:06d}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
