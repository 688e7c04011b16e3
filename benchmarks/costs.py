"""What each captioner costs in steady state, beside the first release's starter.

python -m benchmarks.costs PHOTOS
"""

import argparse
import functools
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.captioning import copies
from benchmarks.pairs import Clock, in_fresh_process, print_ratio, take_turns
from benchmarks.release import TODAY, unpack_release
from benchmarks.vision_language import MODEL

CORES = os.cpu_count()
# Enough for three blocks a worker or more, on two cores. The bundled models' jobs are too large to run without Ray.
IMAGES = {"siglip": 224, "siglip-fast": 416, "resnet50": 828, f"hf:{MODEL}": 24}
RELEASED, RELEASED_IMAGES = "the release's siglip", 414


def steady_rate(folder: str, model: str) -> float:
    """Of `caption` at its defaults, between the workers' first blocks and their last."""
    import ray_caption

    clock = Clock()
    clock.follow_meter("Working")
    with tempfile.TemporaryDirectory() as output:
        assert not ray_caption.caption(folder, output, model=model).failed
    reached = {done: time for time, done in reversed(clock.marks) if done}
    marks, workers = sorted(reached.items()), 1 if model.startswith("hf:") else CORES
    images, seconds = np.mean(marks[-workers:], axis=0) - np.mean(marks[:workers], axis=0)
    return images / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of full-size JPEGs, which are repeated as needed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as scratch:
        release = unpack_release(Path(scratch, "release"))
        (release / "benchmarks").symlink_to(TODAY / "benchmarks")

        def contender(code: Path, model: str, images: int) -> functools.partial[float]:
            folder = copies(options.photos, Path(scratch, str(images)), images)
            return functools.partial(in_fresh_process, "benchmarks.costs:steady_rate", folder, model, code=code)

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
