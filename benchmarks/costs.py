"""What each captioner costs in steady state.

python -m benchmarks.costs PHOTOS
"""

import argparse
import functools
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.pairs import in_fresh_process, print_ratio, take_turns
from benchmarks.steady_job import CORES, SPARE_PHOTOS, copies
from benchmarks.vision_language import MODEL

# Enough for three blocks a worker or more, on two cores.
IMAGES = {"siglip": 224, "siglip-fast": 416, "resnet50": 828, f"hf:{MODEL}": 24}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of full-size JPEGs, which are repeated as needed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as scratch:
        folder = copies(options.photos, Path(scratch, "photos"), max(IMAGES.values()) + SPARE_PHOTOS)
        rate = functools.partial(in_fresh_process, "benchmarks.steady_job:rate", folder)
        contenders = {model: functools.partial(rate, images, model) for model, images in IMAGES.items()}
        figures = take_turns(contenders, options.rounds, "images/s")
    for name, rates in figures.items():
        hours = [CORES * 1e6 / rate / 3600 for rate in rates]
        print(f"{name}: {statistics.median(hours):.0f} core-hours a million ({min(hours):.0f} to {max(hours):.0f})")
    print_ratio(figures, "siglip-fast", "siglip")


if __name__ == "__main__":
    main()
