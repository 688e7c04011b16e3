"""Today's commands beside those of the first release, which is taken from git's history.

python -m benchmarks.release start PHOTOS
python -m benchmarks.release training COCO/dataset_coco.json
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import print_ratio, take_turns

RELEASE, TODAY = "4f5699d", Path(__file__).parents[1]
TRAINING_PHOTOS, VALIDATION_PHOTOS = 2500, 50


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "ray_caption"], cwd=TODAY, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def seconds(code: Path, *arguments: object) -> float:
    """Of one command, from Enter to the prompt."""
    started, command = time.monotonic(), [sys.executable, "-m", "ray_caption", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(code)}  # For Ray's workers
    subprocess.run(command, cwd=code, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def start(photos: Path, versions: dict[str, Path], scratch: Path) -> None:
    for model in ("resnet50", "siglip"):
        ten = ["caption", photos, "--limit", 10, "--overwrite", "--model", model, "-o"]
        runs = {
            name: functools.partial(seconds, code, *ten, scratch / f"{name}-out") for name, code in versions.items()
        }
        for run in runs.values():
            run()  # To warm the caches
        print_ratio(take_turns(runs, 3, f"s for ten photos with {model}"), "release", "today")


def training(annotations: Path, versions: dict[str, Path], scratch: Path) -> None:
    """One epoch on a part of COCO. Every word is kept, so that the vocabulary is near that of a larger part."""
    images, work = json.loads(annotations.read_text())["images"], scratch / "work"
    part = [image for image in images if image["split"] == "train"][:: len(images) // TRAINING_PHOTOS]
    part += [image for image in images if image["split"] == "val"][:VALIDATION_PHOTOS]
    (scratch / "dataset.json").write_text(json.dumps({"images": part}))
    seconds(
        TODAY,
        "prepare",
        scratch / "dataset.json",
        "-o",
        work,
        "--images",
        annotations.parent,
        "--set",
        "prepare.min_count=1",
    )
    seconds(versions["release"], "extract", work, "--backbone", "timm/resnet50.a1_in1k")
    seconds(versions["release"], "topics", work, "--set", "topics.epochs=1")

    def rate(name: str, code: Path) -> float:
        run = f"{name}-{time.time_ns()}"
        seconds(code, "train", work, "--name", run, "--set", "train.epochs=1")
        (epoch,) = json.loads((work / "runs" / run / "run.json").read_text())["epochs"]
        words = len(json.loads((work / "runs" / run / "model/model.json").read_text())["vocabulary"])
        print(f"{name}: loss {epoch['loss']:.3f}, with {words:,} words", flush=True)
        return (len(part) - VALIDATION_PHOTOS) / epoch["seconds"]

    runs = {name: functools.partial(rate, name, code) for name, code in versions.items()}
    print_ratio(take_turns(runs, 3, "images/s"), "today", "release")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["start", "training"])
    parser.add_argument("input", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        versions = {"release": unpack_release(scratch / "release"), "today": TODAY}
        {"start": start, "training": training}[options.what](options.input.resolve(), versions, scratch)


if __name__ == "__main__":
    main()
