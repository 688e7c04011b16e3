"""`caption` in steady state, beside Ray's own recipe, a DataLoader loop, and the tuned backbone alone.

python -m benchmarks.captioning PHOTOS [--model siglip --images 64]
"""

import argparse
import functools
import itertools
import os
import tempfile
from pathlib import Path

from benchmarks.pairs import in_fresh_process, print_ratio, take_turns
from benchmarks.steady_job import SPARE_PHOTOS, copies

# Each baseline's function, and what it is tried with besides the batch size.
BASELINES = {"Ray's recipe": ("ray_recipe", [()]), "DataLoader loop": ("data_loader", [(0,), (1,)])}


def run(name: str, *arguments: object) -> float:
    return in_fresh_process(f"benchmarks.captioners:{name}", *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of full-size JPEGs, which are repeated as needed")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--images", type=int, default=320, help="for the baselines; faster contenders get more")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 4, 8, 16], help="tried for each baseline")
    parser.add_argument("--float32", action="store_true", help="also run `caption` in float32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(BENCHMARK_MODEL=options.model, RAY_ADDRESS="local")
    with tempfile.TemporaryDirectory() as scratch:
        few = copies(options.photos, Path(scratch, "few"), options.images)
        many = copies(options.photos, Path(scratch, "many"), 7 * options.images + SPARE_PHOTOS)
        product = functools.partial(in_fresh_process, "benchmarks.steady_job:rate", many)
        contenders = {}
        for label, (name, extras) in BASELINES.items():
            tried = [(size, *extra) for size in options.batch_sizes for extra in extras]
            rates = {arguments: round(run(name, few, *arguments), 1) for arguments in tried}
            print(f"{label}, by batch size and loader processes: {rates}", flush=True)
            contenders[label] = functools.partial(run, name, few, *max(rates, key=rates.__getitem__))
        if options.float32:
            contenders["caption, float32"] = functools.partial(product, 3 * options.images, options.model, "float32")
        contenders["caption"] = functools.partial(product, 7 * options.images, options.model)
        contenders["backbone alone"] = functools.partial(run, "backbone_alone", few, 15)
        figures = take_turns(contenders, options.rounds, "images/s")
    products = [name for name in figures if name.startswith("caption")]
    for ours, theirs in [*itertools.product(products, BASELINES), ("caption", "backbone alone")]:
        print_ratio(figures, ours, theirs)


if __name__ == "__main__":
    main()
