"""What `caption`'s default precision costs in CIDEr and in subjects named, against float32 on the same photos.

python -m benchmarks.precision DATASET.json WORK [--split val --photos 1000 --model siglip-fast]

The dataset is in Karpathy's layout. The float32 captions are kept in WORK, so a run under another
ONEDNN_MAX_CPU_ISA makes only its own.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import pandas as pd

import ray_caption
from ray_caption.artifacts.model_folder import STARTER_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--photos", type=int, help="a seeded sample of the split; all of it by default")
    parser.add_argument("--model", default=STARTER_MODEL)
    options = parser.parse_args()
    entries = [entry for entry in json.loads(options.dataset.read_text())["images"] if entry["split"] == options.split]
    sample = random.Random(0).sample(entries, options.photos or len(entries))
    photos = [options.dataset.parent / entry["filepath"] / entry["filename"] for entry in sample]

    exact = options.work / f"{options.dataset.stem}-{options.split}-{len(photos)}-{Path(options.model).name}"
    ray_caption.caption(photos, exact, model=options.model, precision="float32")
    with tempfile.TemporaryDirectory() as scratch:
        rounded = Path(scratch, "default")
        ray_caption.caption(photos, rounded, model=options.model)
        ours = ray_caption.evaluate(rounded, options.dataset, split=options.split, against=exact)
        both = pd.read_parquet(rounded).merge(pd.read_parquet(exact), on="uri")

    low, high = ours["CIDEr_difference_low"], ours["CIDEr_difference_high"]
    print(f"{len(both):,} photos, {(both.caption_x == both.caption_y).mean():.0%} with the same caption")
    print(f"CIDEr {ours['CIDEr']:.3f}, which is {ours['CIDEr_difference']:+.3f} ({low:+.3f} to {high:+.3f})")
    if "subjects_named" in ours:
        theirs = ray_caption.evaluate(exact, options.dataset, split=options.split)
        print(f"Subjects named {ours['subjects_named']:.1%}, against {theirs['subjects_named']:.1%}")


if __name__ == "__main__":
    main()
