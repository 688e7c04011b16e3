"""When failed images should stop a job."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.batch_run import BatchRun
from ray_caption.batch.plan import Backlog
from ray_caption.errors import RayCaptionError, TemporaryError
from ray_caption.sources.urls import host_of
from ray_caption.storage.tables import ErrorKind

HANDFUL = 10
"""So few failed or vanished images are never taken for an accident."""
_FAIR_SAMPLE = 100
_OUTAGE_STREAK = 200


class CircuitBreaker:
    """Counts a run's failures, and stops it when they point to a fault in more than single images."""

    def __init__(self, max_share: float, backlog: Backlog) -> None:
        self._max_share, self._backlog = max_share, backlog
        self.kinds: Counter[str] = Counter()
        self.succeeded = 0
        self._examples: dict[str, str] = {}
        self._tried = self._failed = self._unreachable_streak = self._failed_urls = 0
        self._answering_hosts: set[str] = set()
        self._failing_hosts: Counter[str] = Counter()

    @property
    def handled(self) -> int:
        """The images that have a result, failed or not."""
        return self.succeeded + self.kinds.total()

    def add(self, block: pa.Table) -> None:
        failed = block["error_kind"].is_valid().to_numpy()
        self.succeeded += int((~failed).sum())
        unreachable = np.zeros(len(block), np.bool_)
        block = block.select(["uri", "error_kind", "error", "_row"])
        for index, row in zip(np.flatnonzero(failed), block.filter(failed).to_pylist(), strict=True):
            self.kinds[row["error_kind"]] += 1
            self._examples.setdefault(row["error_kind"], f"{row['uri']}: {row['error']}")
            unreachable[index] = row["error_kind"] == ErrorKind.UNREACHABLE
        self._unreachable_streak = self._unreachable_streak + len(block) if unreachable.all() else 0
        # That a known bad file fails again says nothing about this job's health.
        telling = ~unreachable & ~self._backlog.failed_before[block["_row"].to_numpy()]
        telling |= pc.equal(block["error_kind"], ErrorKind.HOST_FAILED.value).fill_null(False).to_numpy()
        # A list may begin with all the rows of one bad host, so URLs are judged only at the end.
        urls = pc.match_substring_regex(block["uri"], "^https?://").to_numpy()
        self._add_urls(block.filter(telling & urls))
        self._tried += int((telling & ~urls).sum())
        self._failed += int((telling & ~urls & failed).sum())

    def _add_urls(self, rows: pa.Table) -> None:
        for uri, kind in zip(rows["uri"].to_pylist(), rows["error_kind"].to_pylist(), strict=True):
            if kind == ErrorKind.HOST_FAILED:
                self._failing_hosts[host_of(uri)] += 1
            elif kind:
                self._failed_urls += 1
            else:
                self._answering_hosts.add(host_of(uri))

    def commonest(self) -> str:
        kind, count = self.kinds.most_common(1)[0]
        return f"The commonest cause is {kind} ({count:,}), as in {self._examples[kind]}"

    def check(self) -> None:
        if self._unreachable_streak >= _OUTAGE_STREAK:
            raise TemporaryError(
                f"Storage or a server is not answering, so the job stopped. Run it again. {self.commonest()}"
            )
        if self._tried >= _FAIR_SAMPLE and self._failed > self._max_share * self._tried:
            raise RayCaptionError(
                f"{self._failed:,} of {self._tried:,} images failed, so the job stopped. {self.commonest()} "
                "Mend that and use `retry_failed=True`, or go on with `max_failed_share=1`."
            )

    def check_for_outage(self) -> None:
        """Raise if images are left for a reason that may pass. A host may also have gone for good."""
        if self.kinds[ErrorKind.UNREACHABLE]:
            raise self._run_again(ErrorKind.UNREACHABLE)
        if self._max_share < 1 and self._failing_hosts and self._a_failing_host_has_served():
            raise self._run_again(ErrorKind.HOST_FAILED, " If that lasts, accept it with `max_failed_share=1`.")

    def _a_failing_host_has_served(self) -> bool:
        """In this run or in an earlier one. Such a host has an outage, and is not dead."""
        if self._answering_hosts & self._failing_hosts.keys():
            return True
        failing = pa.array(list(self._failing_hosts), pa.string())
        for rows in self._backlog.target.table.read(["uri", "error_kind"]):
            served = pc.extract_regex(rows["uri"].filter(rows["error_kind"].is_null()), "^https?://(?P<host>[^/?]*)")
            if pc.any(pc.is_in(pc.struct_field(served, "host"), value_set=failing)).as_py():
                return True
        return False

    def _run_again(self, kind: ErrorKind, way_out: str = "") -> TemporaryError:
        return TemporaryError(
            f"{self.kinds[kind]:,} of the requests failed for a reason that may pass. Run the same command again."
            f"{way_out} The first was {self._examples[kind]}"
        )

    def check_at_end(self, run: BatchRun) -> None:
        self.check_for_outage()
        # A host that has never served an image is taken to be dead, unless most are.
        if self._failing_hosts.total() > self._max_share * run.listed:
            raise self._run_again(ErrorKind.HOST_FAILED)
        if run.failed + run.failed_earlier == run.listed and self._max_share < 1:
            cause = self.commonest() if self.kinds else "The rows say why; mend that and use `retry_failed=True`."
            raise RayCaptionError(f"No image could be read. {cause}")
        failed = self._failed + self._failed_urls
        if failed > max(HANDFUL, self._max_share * run.listed):
            raise RayCaptionError(
                f"{failed:,} of {run.listed:,} images failed. {self.commonest()} "
                "Mend that and use `retry_failed=True`, or accept it with `max_failed_share=1`."
            )
