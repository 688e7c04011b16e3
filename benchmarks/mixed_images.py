"""Draws the 100 images on which captions are read: 50 ordinary photos, 30 unusual ones and 20 non-photos.

python -m benchmarks.mixed_images PASCAL_PHOTOS VARIED_TEST_PHOTOS OUTPUT

The bundled models have learned from the other splits of `varied`.
"""

import argparse
import random
import shutil
from pathlib import Path

from benchmarks.non_photos import KINDS


def draw_photos(folder: Path, count: int, chance: random.Random) -> list[Path]:
    return chance.sample(sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg")), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ordinary", "unusual", "output"):
        parser.add_argument(name, type=Path)
    options, chance = parser.parse_args(), random.Random(0)
    options.output.mkdir()
    for group, folder, count in (("ordinary", options.ordinary, 50), ("unusual", options.unusual, 30)):
        for photo in draw_photos(folder, count, chance):
            shutil.copy(photo, options.output / f"{group}-{photo.name}")
    for number, kind in enumerate(2 * KINDS):
        kind(chance).save(options.output / f"non-photo-{kind.__name__}-{number}.png")


if __name__ == "__main__":
    main()
