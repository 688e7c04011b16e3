"""The photos that `search` and `duplicates` are measured on: 5,000 real ones, and copies of some of them.

python -m benchmarks.collection VARIED COCO FOLDER

VARIED and COCO are datasets in Karpathy's layout. No test photo is taken. FOLDER gets the copies, `truth.json`, and a
caption output with embeddings. A third of the photos, with 200 copies of their own, is for tuning.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from tests.support import local

PHOTOS, TUNING_COPIES, MEASURED_COPIES = 5000, 200, 500


def resized(image: Image.Image, chance: random.Random) -> Image.Image:
    return ImageOps.scale(image, chance.uniform(0.4, 0.8))


def cropped(image: Image.Image, chance: random.Random) -> Image.Image:
    return ImageOps.crop(image, tuple(round(side * chance.uniform(0, 0.1)) for side in image.size * 2))


def toned(image: Image.Image, chance: random.Random) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(chance.uniform(0.8, 1.2))
    return image


def signed(image: Image.Image, chance: random.Random) -> Image.Image:
    place = (image.width * chance.uniform(0.02, 0.4), image.height * chance.uniform(0.7, 0.9))
    ImageDraw.Draw(image).text(place, "(c) Example 2026", "white", font_size=image.width // 16)
    return image


EDITS = {
    "resized": resized,
    "recompressed": lambda image, chance: image,
    "cropped": cropped,
    "toned": toned,
    "signed": signed,
    "grey": lambda image, chance: image.convert("L"),
    "mirrored": lambda image, chance: ImageOps.mirror(image),
    "framed": lambda image, chance: ImageOps.expand(
        image, round(min(image.size) * chance.uniform(0.02, 0.06)), "white"
    ),
    "sharpened": lambda image, chance: image.filter(ImageFilter.UnsharpMask()),
    "cropped, toned and resized": lambda image, chance: resized(toned(cropped(image, chance), chance), chance),
}


def photos_of(dataset: Path) -> list[dict]:
    """Validation photos come first."""
    images = [image for image in json.loads(dataset.read_text())["images"] if image["split"] != "test"]
    return [
        {
            "uri": str((dataset.parent / image["filepath"] / image["filename"]).resolve()),
            "label": image.get("label"),
            "captions": [sentence["raw"] for sentence in image["sentences"]],
        }
        for image in sorted(images, key=lambda image: image["split"] != "val")
    ]


def plant(originals: list[dict], folder: Path, chance: random.Random) -> list[dict]:
    folder.mkdir(parents=True, exist_ok=True)
    copies = []
    for number, original in enumerate(originals):
        edit, path = list(EDITS)[number % len(EDITS)], folder / f"{number}.jpg"
        image = EDITS[edit](Image.open(original["uri"]).convert("RGB"), chance)
        image.save(path, quality=chance.randint(20, 50) if edit == "recompressed" else chance.randint(70, 90))
        copies.append({"uri": str(path), "of": original["uri"], "edit": edit, "tuning": original["tuning"]})
    return copies


def main(varied: Path, coco: Path, folder: Path) -> None:
    photos, chance = (photos_of(varied) + photos_of(coco))[:PHOTOS], random.Random(0)
    chance.shuffle(photos)
    for number, photo in enumerate(photos):
        photo["tuning"] = number < PHOTOS // 3
    copies = plant(photos[:TUNING_COPIES] + photos[-MEASURED_COPIES:], folder / "copies", chance)
    (folder / "truth.json").write_text(json.dumps({"photos": photos, "copies": copies}))
    rows = sorted(copies + photos, key=lambda row: not row["tuning"])
    (folder / "all.txt").write_text("".join(row["uri"] + "\n" for row in rows))
    local.caption(folder / "all.txt", folder / "captions", embeddings=True)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
