"""A second pass over an output, in which another model redoes the least confident rows."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_caption.artifacts.batch_run import BatchRun, FallbackCounts
from ray_caption.artifacts.caption_output import confidence_column
from ray_caption.artifacts.corrections import ORIGIN, is_by_person, model_column_names
from ray_caption.artifacts.recipe import Recipe
from ray_caption.batch.circuit_breaker import HANDFUL
from ray_caption.batch.first_captions import telling, told_columns
from ray_caption.batch.job import ImageExecutor, Pass
from ray_caption.batch.plan import DONE, Plan, Target
from ray_caption.batch.predictor import ImageWork
from ray_caption.batch.writer import PartWriter
from ray_caption.errors import RayCaptionError
from ray_caption.progress import counted, log
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.tables import TRANSIENT_ERRORS, PartTable, conform, read_parquet, write_parquet

_FAILURES = pa.schema([(name, pa.string()) for name in ("uri", "source_version", "error", "error_kind", "asked")])


class Failures:
    """The images that one fallback model could not caption. They keep their first caption.

    One is sent again only when its photo changes, or a value in its prompt. `asked` is a fingerprint of those values.
    """

    def __init__(self, output: str, model_id: str, prompt_columns: list[str], forget: bool) -> None:
        self.path, self.prompt_columns = files.join(output, "_fallback", f"{model_id}.parquet"), prompt_columns
        self._changed = forget and files.stat(self.path) is not None
        stored = read_parquet(self.path) if files.stat(self.path) and not forget else _FAILURES.empty_table()
        self.rows = conform(stored, _FAILURES)

    def add(self, failed: pa.Table) -> None:
        lasting = failed.filter(pc.invert(pc.is_in(failed["error_kind"], value_set=TRANSIENT_ERRORS)))
        noted = lasting.select(_FAILURES.names[:-1]).append_column("asked", self._asked(lasting))
        self.rows = pa.concat_tables([self.rows, conform(noted, _FAILURES)])
        self._changed |= bool(len(lasting))

    def holds(self, rows: pa.Table) -> pa.ChunkedArray:
        """For each row, whether this very request has failed. A failure without `asked` stands for any values."""
        failed = _keys(self.rows, self.rows["asked"].fill_null("")).combine_chunks()
        whatever_asked = pc.is_in(_keys(rows, ""), value_set=failed)
        if self.rows["asked"].null_count == len(self.rows):
            return whatever_asked
        return pc.or_(whatever_asked, pc.is_in(_keys(rows, self._asked(rows)), value_set=failed))

    def _asked(self, rows: pa.Table) -> pa.Array:
        if not self.prompt_columns:
            return pa.nulls(len(rows), pa.string())
        values = rows.select(self.prompt_columns).to_pylist()
        return pa.array([fingerprint(*map(str, row.values())) for row in values], pa.string())

    def save(self) -> None:
        if self._changed:
            write_parquet(self.path, self.rows)
            self._changed = False


class Selection:
    """Picks the rows to redo, a part at a time: the least confident, as far as `max_fallback_share` allows."""

    def __init__(self, table: PartTable, recipe: Recipe, fallback_id: str, failures: Failures) -> None:
        self._recipe, self._fallback_id, self._failures = recipe, fallback_id, failures
        self._confidence = confidence_column(table.schema)
        own = ["uri", "source_version", "error_kind", "model_id", "run_id", self._confidence]
        if origin := model_column_names(table.schema).get(ORIGIN.name):
            own.append(origin)
        self.columns = list(dict.fromkeys([*own, *failures.prompt_columns]))
        self.sent_earlier = self.failed_earlier = 0
        captioned, ranks = 0, [np.empty(0, np.float32)]
        for rows in table.read(self.columns):
            captioned += rows["error_kind"].null_count
            self.sent_earlier += int(self._was_sent(rows).sum())
            self.failed_earlier += int(failures.holds(rows).to_numpy().sum())
            rank = self._rank(rows)
            ranks.append(rank[np.isfinite(rank)])
        doubtful = np.sort(np.concatenate(ranks))
        chosen = doubtful[: max(0, int(recipe.max_fallback_share * captioned + 1e-9) - self.sent_earlier)]
        self.over_budget = len(doubtful) - len(chosen)
        self._cut = chosen[-1] if len(chosen) else -np.inf
        # Many unfamiliar images have a confidence of exactly 0, so the cut can fall among equals.
        self._equals_left = int((chosen == self._cut).sum())

    def __call__(self, rows: pa.Table) -> pa.Array:
        rank = self._rank(rows)
        equals = np.flatnonzero(rank == self._cut)[: self._equals_left]
        self._equals_left -= len(equals)
        picked = rank < self._cut
        picked[equals] = True
        return pa.array(picked)

    def is_due(self, rows: pa.Table) -> np.ndarray:
        """Whether each row would be picked if there were no limit."""
        return np.isfinite(self._rank(rows))

    def _was_sent(self, rows: pa.Table) -> np.ndarray:
        return pc.or_(pc.equal(rows["model_id"], self._fallback_id), self._failures.holds(rows)).to_numpy()

    def _rank(self, rows: pa.Table) -> np.ndarray:
        """The confidence of a row that is due, -1 for that of an earlier fallback, and infinity for the others."""
        is_first = pc.equal(rows["model_id"], self._recipe.model_id).to_numpy()
        rank = np.where(is_first, rows[self._confidence].fill_null(np.inf).to_numpy(), np.float32(-1))
        is_current = pc.and_(rows["error_kind"].is_null(), pc.greater_equal(rows["run_id"], self._recipe.stale_before))
        is_due = is_current.to_numpy() & ~self._was_sent(rows) & (rank.astype(np.float64) < self._recipe.min_confidence)
        return np.where(is_due & ~is_by_person(rows), rank, np.float32(np.inf))


class FallbackPass(Pass):
    """Redoes the doubtful rows among the plan's images, and adds its counts to the record of the same run.

    Only a new caption replaces a row, and a column that the fallback does not give keeps the first model's value.
    """

    _title = "Fallback"

    def __init__(
        self, work: ImageWork, plan: Plan, record: BatchRun, confirm_lock: Callable[[], None], recipe: Recipe
    ) -> None:
        assert recipe.fallback is not None
        table, model_id = plan.backlogs[0].target.table, recipe.fallback.model_id
        self._told = told_columns(recipe, table.schema)
        from_list = [name for name in recipe.fallback.prompt_columns if name not in self._told]
        self._failures = Failures(table.folder, model_id, from_list, forget=work.settings.retry_failed)
        selection = Selection(table, recipe, model_id, self._failures)
        self._backlog = plan.redo_only(Target(table, stamp={"model_id": model_id}), selection.columns, selection)
        self._writer = PartWriter(self._backlog, record.run_id, confirm_lock)
        self._selection = selection
        record.fallback = FallbackCounts(planned=plan.count_pending(), over_budget=selection.over_budget)
        record.state = "running"
        super().__init__(work, plan, record, counts=record.fallback)

    def run(self, executor: ImageExecutor) -> None:
        parts = self._backlog.target.table.read([*self._selection.columns, *self._told.values()])
        with telling(self._plan, (rows.filter(self._selection.is_due(rows)) for rows in parts), self._told):
            super().run(executor)

    def _add_rows(self, block: pa.Table) -> pa.Table:
        block = block.filter(self._backlog.row_status[block["_row"].to_numpy()] != DONE)
        failed = block.filter(block["error"].is_valid())
        self._backlog.row_status[failed["_row"].to_numpy()] = DONE
        self._failures.add(failed)
        self._writer.add(block.filter(block["error"].is_null()))
        return block

    def _write_rows(self) -> None:
        self._writer.commit()
        self._failures.save()

    def close(self) -> None:
        """Record how the run ended. An outage fails it, and so do more failures than `max_failed_share`."""
        with self._committing_on_error():
            self._breaker.check_for_outage()
            self._check_failed_share()
        self.record.state = "finished"
        self.record.save_in(self._folder)
        over_budget = self._selection.over_budget
        over = f", and {over_budget:,} more left by max_fallback_share" if over_budget else ""
        log.info("Fallback: %s redone%s.", counted(self._breaker.succeeded, "doubtful caption"), over)
        if self._breaker.kinds:
            failed = counted(self._breaker.kinds.total(), "image")
            log.warning("the fallback failed on %s, whose first captions stay. %s", failed, self._breaker.commonest())

    def _check_failed_share(self) -> None:
        """Over all runs, as a rerun sends no failed image again and must not pass for that."""
        failed = self._selection.failed_earlier + self._breaker.kinds.total()
        sent = self._selection.sent_earlier + self._breaker.handled
        if failed > max(HANDFUL, self._work.settings.max_failed_share * sent):
            cause = self._breaker.commonest() if self._breaker.kinds else f"{self._failures.path} says why."
            raise RayCaptionError(
                f"The fallback failed on {failed:,} of {sent:,} images, whose first captions stay. {cause} "
                "Mend that and use `retry_failed=True`, or accept it with `max_failed_share=1`."
            )


def _keys(rows: pa.Table, asked: pa.Array | str) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(rows["uri"], rows["source_version"].fill_null(""), asked, "\n")
