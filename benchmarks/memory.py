"""The peak memory of `prepare` on a million images.

python -m benchmarks.memory
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.scale import run_measured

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


def measure(label: str, *arguments: object) -> None:
    seconds, peak = run_measured([sys.executable, "-m", "ray_caption", *map(str, arguments)])
    print(f"{label}: {peak:,.0f} MB, {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_annotations(folder, options.images)
        for name in ("table.csv", "coco.json"):
            measure(f"prepare {name}", "prepare", folder / name, "-o", folder / "work")


if __name__ == "__main__":
    main()
