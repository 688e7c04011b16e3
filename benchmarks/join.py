"""The peak memory of `export --join`, for an output and a shuffled CSV catalogue of the same photos.

python -m benchmarks.join
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ray_caption.artifacts.caption_output import caption_table_with
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe

_PART_ROWS = 10_000


def urls(numbers: np.ndarray) -> list[str]:
    return [f"https://photos.invalid/catalogue/2026/{number:012}.jpg" for number in numbers]


def write_inputs(folder: Path, rows: int) -> None:
    table, order = caption_table_with(str(folder / "out"), []), np.random.default_rng(0).permutation(rows)
    Recipe(models=["0123456789abcdef"], names=[], decoding={}).save(str(folder / "out" / RECIPE_FILE))
    run_id = "000001-20260101T000000Z"
    with open(folder / "catalogue.csv", "w") as catalogue:
        catalogue.write("sku,image_url,title\n")
        for start in range(0, rows, _PART_ROWS):
            numbers = np.arange(start, min(start + _PART_ROWS, rows))
            columns = {
                "uri": urls(numbers),
                "caption": [f"a brown dog runs on the grass with {n:012}" for n in numbers],
            }
            columns |= {"run_id": [run_id] * len(numbers), "model_id": ["0123456789abcdef"] * len(numbers)}
            table.write_part(table.part_path(run_id, start // _PART_ROWS), pa.table(columns))
            listed = order[numbers]
            catalogue.writelines(f"{n:012},{url},A thing\n" for n, url in zip(listed, urls(listed), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), rows)
        started = time.monotonic()
        command = [sys.executable, "-m", "ray_caption", "export", "out", "--join", "catalogue.csv", "-o", "joined.csv"]
        subprocess.run(command, cwd=scratch, check=True)
        seconds, peak = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        as_text = pyarrow.csv.ConvertOptions(column_types={"sku": pa.string()})
        batches = pyarrow.csv.open_csv(Path(scratch, "joined.csv"), convert_options=as_text)
        right = sum(pc.equal(each["sku"], pc.utf8_slice_codeunits(each["caption"], -12)).true_count for each in batches)
    print(f"{rows:,} rows in {seconds:.0f} s and {peak:,.0f} MB; {right:,} have their own photo's caption")


if __name__ == "__main__":
    main()
