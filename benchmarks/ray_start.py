"""The whole `caption` command at several sizes: as it chooses to run, beside each of the two ways forced.

python -m benchmarks.ray_start PHOTOS [--sizes 10 200 201 1000 5000 --rounds 3]
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import print_ratio, take_turns
from benchmarks.steady_job import copies

COMMAND = "from ray_caption.cli import main; main()"
STAY_HERE = """
from ray_caption.distributed import in_process
in_process.begins_here = lambda *_: True
in_process.Forecast.favours_ray = lambda *_: False
"""
# Each way's program, and its RAY_ADDRESS.
WAYS = {"as chosen": (COMMAND, ""), "in this process": (STAY_HERE + COMMAND, ""), "on Ray": (COMMAND, "local")}


def seconds(way: str, photos: Path, model: str) -> float:
    program, address = WAYS[way]
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-c", program, "caption", photos, "-o", output, "--model", model, "--show", "0"]
        started = time.monotonic()
        done = subprocess.run(command, env=os.environ | {"RAY_ADDRESS": address}, capture_output=True, text=True)
        elapsed = time.monotonic() - started
    if done.returncode:
        sys.exit(done.stderr)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of full-size JPEGs, which are repeated as needed")
    parser.add_argument("--model", default="siglip-fast")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 200, 201, 1000, 5000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        seconds("as chosen", copies(options.photos, Path(scratch, "warm-up"), 1), options.model)  # It may compile.
        for size in options.sizes:
            print(f"{size:,} photos", flush=True)
            photos = copies(options.photos, Path(scratch, str(size)), size)
            contenders = {way: functools.partial(seconds, way, photos, options.model) for way in WAYS}
            figures = take_turns(contenders, options.rounds, "s")
            faster = min(("in this process", "on Ray"), key=lambda way: statistics.median(figures[way]))
            print_ratio(figures, "as chosen", faster)
            print_ratio(figures, "on Ray", "in this process")


if __name__ == "__main__":
    main()
