"""How long a rerun takes to find the 1% of new images in a list, against a made-up output of 20 million rows.

The photos do not exist, so it runs with `check_changes=False`. By default, a rerun also asks the file system for each
photo's version and compares it, which this leaves out.

python -m benchmarks.rerun
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.batch.plan import Plan
from ray_caption.batch.predictor import ImageWork
from ray_caption.config.settings import CaptionSettings, DecodingSettings
from ray_caption.distributed.executors import LocalExecutor
from ray_caption.stages.caption import run_caption
from ray_caption.storage.tables import CAPTIONS, PartTable

RUN_ID = "000001-20260101T000000Z"
NEW_EVERY = 101


def uris(numbers: np.ndarray) -> list[str]:
    return [f"/photo-archive/camera-uploads/{n // 10_000:05d}/IMG_{n:012d}.jpg" for n in numbers.tolist()]


def make_up(folder: Path, rows: int) -> None:
    from tests.support.collection import write_tiny_model

    model_id = load_model(str(write_tiny_model(folder))).id
    Recipe(models=[model_id], names=[], decoding=DecodingSettings()).save(str(folder / "out" / RECIPE_FILE))
    table = PartTable(str(folder / "out"), CAPTIONS)
    same = {"caption": "a dog runs through the grass", "source_version": "2400000-1767225600000000000"}
    same |= {"model_id": model_id, "run_id": RUN_ID}
    with pq.ParquetWriter(folder / "list.parquet", pa.schema([("uri", pa.string())])) as listing:
        for part in range(rows // 10_000):
            numbers = np.arange(part * 10_100, (part + 1) * 10_100)
            listing.write_table(pa.table({"uri": uris(numbers)}))
            columns = {name: pa.repeat(value, 10_000) for name, value in same.items()}
            done = pa.table({"uri": uris(numbers[numbers % NEW_EVERY != 0]), **columns})
            table.write_part(table.part_path(RUN_ID, part), done)


def find_new(folder: Path, rows: int) -> None:
    """The real command, up to the moment at which it would hand its plan to Ray."""

    class PlanChecker(LocalExecutor):
        def process_images(self, work: ImageWork, plan: Plan) -> NoReturn:
            found = pa.concat_tables(plan.pending_items(4096))["uri"].to_pylist()
            sys.exit(found != uris(np.arange(rows // 100) * NEW_EVERY))

    settings = CaptionSettings(
        input=folder / "list.parquet", output=folder / "out", model=folder / "model0", check_changes=False
    )
    run_caption(settings, PlanChecker())
    sys.exit("no new images were found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--find-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.find_in:
        find_new(options.find_in, options.rows)
    from benchmarks.scale import run_measured  # Here, so that the measured process does not import torch.

    with tempfile.TemporaryDirectory() as scratch:
        make_up(Path(scratch), options.rows)
        _, peak = run_measured([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--find-in", scratch])
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = f"{used.ru_utime + used.ru_stime:.0f} CPU seconds, {peak:.0f} MB"
    print(f"Found the {options.rows // 100:,} new images beside {options.rows:,} rows: {cost}")


if __name__ == "__main__":
    main()
