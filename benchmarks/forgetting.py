"""What the README's fine-tuning commands gain on new subjects, and what they lose on everything else.

python -m benchmarks.forgetting GROCERIES FOLDER COCO VARIED [--tuning]

GROCERIES is the `dataset` folder of the Grocery Store Dataset (Klasson, Zhang and Kjellström, 2019). Its classes are
varieties and brands, which the starter does not know. Each photo gets one caption, made from its class by a template.
The starter learns from 5 photos each of 30 classes, and is scored on 10 more, which were taken on other visits.
Settings are chosen with `--tuning`, which takes 30 other classes and no test photo.
The other datasets are in Karpathy's layout, and their validation photos show what was lost.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import ray_caption
from benchmarks import non_photos
from ray_caption.config.settings import DEFAULT_MIN_CONFIDENCE
from ray_caption.metrics.reward import CiderReward
from ray_caption.metrics.scores import cider
from ray_caption.text.tokens import tokenize
from ray_caption.training.finishing.confidence import FITTING_CIDER
from tests.support import local

STARTER, SUBJECTS, TAUGHT, NEW = "siglip-fast", 30, 5, 10
Photos = dict[str, list[str]]
"""Each photo's reference captions."""


def caption_of(photo: Path) -> str:
    name, group = photo.parent.name.replace("-", " ").lower(), photo.parent.parent.name.lower()
    if "Packages" in photo.parts:
        return f"a carton of {name} in a shop"
    name += f" {group}" if group in ("apple", "pear") else ""
    return f"fresh {name} for sale in a grocery store"


def groceries(folder: Path, tuning: bool) -> tuple[Photos, Photos]:
    """The photos to teach with, and new ones of the same subjects."""
    chance = random.Random(0)
    classes = sorted({photo.parent.relative_to(folder / "train") for photo in folder.glob("train/**/*.jpg")})
    chance.shuffle(classes)
    taught, new = [], []
    for each in classes[SUBJECTS : 2 * SUBJECTS] if tuning else classes[:SUBJECTS]:
        photos = sorted((folder / "train" / each).glob("*.jpg"))
        chance.shuffle(photos)
        taught += photos[:TAUGHT]
        others = photos[TAUGHT:] if tuning else sorted((folder / "test" / each).glob("*.jpg"))
        new += chance.sample(others, min(NEW, len(others)))
    return tuple({str(photo): [caption_of(photo)] for photo in photos} for photos in (taught, new))


def validation_photos(dataset: Path) -> Photos:
    images = (image for image in json.loads(dataset.read_text())["images"] if image["split"] == "val")
    return {
        str(dataset.parent / image["filepath"] / image["filename"]): [each["raw"] for each in image["sentences"]]
        for image in images
    }


def fine_tune(taught: Photos, folder: Path) -> dict[str, str | Path]:
    """The models to compare."""
    table, work = folder / "captions.csv", folder / "work"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption"), *((photo, own[0]) for photo, own in taught.items())])
    ray_caption.prepare(table, work, min_count=2)
    local.extract(work, model=STARTER)
    models = {
        "plain fine-tuning": local.train(work, name="plain", start_from=STARTER, replay=0).model,
        "the defaults": local.train(work, start_from=STARTER).model,
    }
    return {"the starter": STARTER, **models}


def report(model: str | Path, sets: dict[str, Photos]) -> None:
    captioner, chance = ray_caption.Captioner(model), random.Random(1)
    for title, photos in sets.items():
        captions, references = captioner.caption(list(photos)), list(photos.values())
        score = CiderReward(list(map(tokenize, own)) for own in references)
        fits = [
            score([tokenize(each.text)], list(map(tokenize, own)))[0] >= FITTING_CIDER
            for each, own in zip(captions, references, strict=True)
        ]
        trusted = [fit for fit, each in zip(fits, captions, strict=True) if each.confidence >= DEFAULT_MIN_CONFIDENCE]
        print(
            f"  {title}: CIDEr {cider([each.text for each in captions], references):.3f}. "
            f"Mean confidence {sum(each.confidence for each in captions) / len(captions):.2f}, "
            f"and {sum(fits) / len(fits):.0%} fit. "
            f"{len(trusted)} of {len(fits)} are trusted, and {sum(trusted)} of those fit"
        )
    drawn = captioner.caption([kind(chance) for kind in non_photos.KINDS for _ in range(5)])
    by_kind = sum(bool(each.topics) and each.text.endswith(each.topics[0]) for each in drawn)
    print(f"  Non-photos: {by_kind} of {len(drawn)} are called by a name alone", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("groceries", "folder"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    taught, new = groceries(options.groceries, options.tuning)
    others = {path.name: validation_photos(path) for path in options.datasets}
    for title, model in fine_tune(taught, options.folder).items():
        print(title.capitalize())
        report(model, {"New photos of the subjects": new, **others})


if __name__ == "__main__":
    main()
