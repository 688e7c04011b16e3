"""What each captioner costs in steady state, beside the first release's starter.

python -m benchmarks.costs PHOTOS
"""

import argparse
import functools
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.pairs import in_fresh_process, print_ratio, take_turns
from benchmarks.release import TODAY, unpack_release
from benchmarks.steady_job import CORES, SPARE_PHOTOS, copies
from benchmarks.vision_language import MODEL

# Enough for three blocks a worker or more, on two cores.
IMAGES = {"siglip": 224, "siglip-fast": 416, "resnet50": 828, f"hf:{MODEL}": 24}
RELEASED, RELEASED_IMAGES = "the release's siglip", 483


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of full-size JPEGs, which are repeated as needed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as scratch:
        release = unpack_release(Path(scratch, "release"))
        (release / "benchmarks").symlink_to(TODAY / "benchmarks")
        folder = copies(options.photos, Path(scratch, "photos"), max(IMAGES.values()) + SPARE_PHOTOS)

        def contender(code: Path, model: str, images: int) -> functools.partial[float]:
            return functools.partial(in_fresh_process, "benchmarks.steady_job:rate", folder, images, model, code=code)

        contenders = {RELEASED: contender(release, "siglip", RELEASED_IMAGES)}
        contenders |= {model: contender(TODAY, model, images) for model, images in IMAGES.items()}
        figures = take_turns(contenders, options.rounds, "images/s")
    for name, rates in figures.items():
        hours = [CORES * 1e6 / rate / 3600 for rate in rates]
        print(f"{name}: {statistics.median(hours):.0f} core-hours a million ({min(hours):.0f} to {max(hours):.0f})")
    for other in (RELEASED, "siglip"):
        print_ratio(figures, "siglip-fast", other)


if __name__ == "__main__":
    main()
