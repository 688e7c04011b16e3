"""How long a rerun takes to find the 1% of new images in a list, against an anti-join.

The photos do not exist, so it runs with `check_changes=False`. By default, a rerun also asks the file system for each
photo's version and compares it, which this leaves out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.breadth.contest import Case, Contest, duckdb, polars, python
from benchmarks.breadth.inputs import PARTS, in_parts, paths, write_output

NEW_EVERY = 101
FIND_NEW = """
import sys
import pyarrow as pa, pyarrow.parquet as pq
from ray_caption.config.settings import CaptionSettings
from ray_caption.distributed.executors import LocalExecutor
from ray_caption.stages.caption import run_caption

class PlanWriter(LocalExecutor):
    def process_images(self, work, plan):
        plan.grow(to_the_end=True) if not plan.spool.is_whole else None
        pq.write_table(pa.concat_tables(plan.pending_items(4096)).select(["uri"]), "ours.parquet")
        sys.exit(0)

run_caption(CaptionSettings(input="list.parquet", output="out", model="model0", check_changes=False), PlanWriter())
sys.exit("no new images were found")
"""
"""The real command, up to the moment at which it would hand its plan to the workers."""


def write_inputs(folder: Path, entries: int) -> None:
    from ray_caption.artifacts.model_folder import load_model
    from tests.support.collection import write_tiny_model  # It imports torch, which the other cases need not wait for.

    numbers, model_id = np.arange(entries), load_model(str(write_tiny_model(folder))).id
    write_output(folder, numbers[numbers % NEW_EVERY != 0], paths, keywords=False, model_id=model_id)
    with pq.ParquetWriter(folder / "list.parquet", pa.schema([("uri", pa.string())])) as listing:
        for some in in_parts(numbers):
            listing.write_table(pa.table({"uri": paths(some)}))


def check_found(path: Path, entries: int) -> None:
    assert sorted(pq.read_table(path)["uri"].to_pylist()) == paths(np.arange(0, entries, NEW_EVERY)).to_pylist()


@contextmanager
def _rerun(folder: Path, entries: int) -> Iterator[Contest]:
    write_inputs(folder, entries)
    query = f"COPY (FROM 'list.parquet' ANTI JOIN '{PARTS}' USING (uri)) TO 'duckdb.parquet'"
    script = f"""out = pl.scan_parquet('{PARTS}')
pl.scan_parquet('list.parquet').join(out, on='uri', how='anti').sink_parquet('polars.parquet')"""

    def check() -> None:
        for name in ("ours", "duckdb", "polars"):
            check_found(folder / f"{name}.parquet", entries)

    yield Contest(python(folder, FIND_NEW), {"DuckDB": duckdb(folder, query), "Polars": polars(folder, script)}, check)


CASES = [Case("rerun", "Planning a rerun", (1000, 1_000_000), "entries", _rerun)]
