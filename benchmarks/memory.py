"""The peak memory of `prepare` on a million images, and of the gallery of ten million rows.

python -m benchmarks.memory
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.rerun import RUN_ID, uris
from benchmarks.scale import run_measured
from ray_caption.artifacts.caption_output import caption_table_with
from ray_caption.artifacts.recipe import RECIPE_FILE, Recipe
from ray_caption.config.settings import DecodingSettings

CAPTIONS_EACH = 5


def write_annotations(folder: Path, images: int) -> None:
    """The same dataset as a CSV file and in COCO's layout, with an empty file for each photo."""
    chance, words = random.Random(0), ["".join(random.Random(n).choices("aeioulmnrst", k=6)) for n in range(20_000)]
    names = [f"photos/{number // 10_000}/{number:012}.jpg" for number in range(images)]
    for name in names[::10_000]:
        (folder / name).parent.mkdir(parents=True)
    with open(folder / "table.csv", "w") as table, open(folder / "coco.json", "w") as coco:
        table.write("file_name,caption\n")
        coco.write(f'{{"images": {json.dumps([{"id": n, "file_name": name} for n, name in enumerate(names)])}')
        for number, name in enumerate(names):
            (folder / name).touch()
            for place in range(CAPTIONS_EACH):
                text = "A {} {} sitting on a {} near the {}.".format(*chance.choices(words, k=4))
                table.write(f"{name},{text}\n")
                entry = json.dumps({"image_id": number, "id": CAPTIONS_EACH * number + place, "caption": text})
                coco.write((", " if number or place else ', "annotations": [') + entry)
        coco.write("]}")


def write_output(folder: Path, rows: int) -> None:
    """Every caption differs, which is the worst case for counting them."""
    Recipe(models=["0"], names=[], decoding=DecodingSettings()).save(str(folder / RECIPE_FILE))
    table = caption_table_with(str(folder), [])
    for part in range(rows // 10_000):
        numbers = np.arange(part * 10_000, (part + 1) * 10_000)
        same = {"topics": ["dog", "grass"], "model_id": "0", "run_id": RUN_ID, "score": -1.0}
        columns = {name: pa.repeat(value, 10_000) for name, value in same.items()}
        columns |= {"uri": uris(numbers), "caption": [f"a dog runs through field {n}" for n in numbers]}
        table.write_part(table.part_path(RUN_ID, part), pa.table(columns | {"confidence": numbers % 997 / 997}))


def measure(label: str, *arguments: object) -> None:
    seconds, peak = run_measured([sys.executable, "-m", "ray_caption", *map(str, arguments)])
    print(f"{label}: {peak:,.0f} MB, {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.images:
            write_annotations(folder, options.images)
            for name in ("table.csv", "coco.json"):
                measure(f"prepare {name}", "prepare", folder / name, "-o", folder / "work")
        if options.rows:
            write_output(folder / "out", options.rows)
            measure("gallery", "export", folder / "out", "-o", folder / "gallery.html")


if __name__ == "__main__":
    main()
