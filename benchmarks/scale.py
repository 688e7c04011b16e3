"""How time and the driver's memory grow from 100,000 to 1,000,000 images, with a tiny backbone and decoder.

python -m benchmarks.scale
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.collection import caption_command, write_shards, write_tiny_model


def run_measured(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the command's own process (Linux)."""
    started, peak = time.monotonic(), 0.0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(OSError):
                if mark := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = int(mark[1]) * 1024 / 1e6
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.monotonic() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000, help="the smaller run; the larger has ten times as many")
    smaller, results = parser.parse_args().images, []
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_tiny_model(folder)
        for images in (smaller, 10 * smaller):
            shards, output = write_shards(folder / "shards", images), folder / f"out{images}"
            seconds, peak = run_measured(caption_command(shards, "-o", output, "--model", model))
            shutil.rmtree(shards)
            sizes = [pq.read_metadata(part).num_rows for part in output.glob("*.parquet")]
            rows = pq.read_table(output, columns=["uri", "caption"]).drop_null()
            assert len(rows["uri"].unique()) == sum(sizes) == images
            print(
                f"{images:,} images: {seconds:.0f} s, driver's peak {peak:.0f} MB, "
                f"{len(sizes)} files of {statistics.median(sizes):,.0f} rows (median)",
                flush=True,
            )
            results.append((seconds, peak))
    (short, low), (long, high) = results
    print(f"Time grew {long / short:.1f}-fold, and the driver's peak by {high - low:.0f} MB")


if __name__ == "__main__":
    main()
