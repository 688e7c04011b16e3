"""From datasets to one corpus: find each photo, settle its split, and merge."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ray_caption.data.annotations import AnnotatedImage, Dataset
from ray_caption.data.uris import file_uri, is_image_name
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.settings import PrepareSettings
from ray_caption.storage import files

SPLITS = ("train", "val", "test")


@dataclass
class CorpusImage:
    image_id: str
    uri: str
    split: str
    captions: list[str]


def hash_fraction(text: str, purpose: str) -> float:
    """A number in [0, 1) that depends on the text alone. Different purposes give unrelated numbers."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{text}".encode()).digest()[:6]) / 2**48


def build_corpus(datasets: Sequence[tuple[Dataset, str]], settings: PrepareSettings) -> list[CorpusImage]:
    """Merge datasets, each given with the folder in which to look for its photos."""
    by_uri: dict[str, CorpusImage] = {}
    taken_ids: set[str] = set()
    for dataset, folder in datasets:
        for image, uri, split in _place(dataset, folder, settings):
            if known := by_uri.get(uri):
                known.captions += [caption for caption in image.captions if caption not in known.captions]
                # A photo that any dataset holds out must stay out of training.
                known.split = max(known.split, split, key=SPLITS.index)
                continue
            image_id, copy = f"{dataset.name}/{image.id}", 1
            while image_id in taken_ids:
                copy += 1
                image_id = f"{dataset.name}{copy}/{image.id}"
            taken_ids.add(image_id)
            by_uri[uri] = CorpusImage(image_id, uri, split, list(image.captions))
    return list(by_uri.values())


def _place(dataset: Dataset, folder: str, settings: PrepareSettings) -> list[tuple[AnnotatedImage, str, str]]:
    located = _locate(dataset, folder)
    if not any(image.split for image in dataset.images):
        return [(image, uri, _split_by_hash(image.id, settings)) for image, uri in located]
    if unsplit := sum(image.split is None for image, _ in located):
        log.info("%s: left out %s in no split", files.name(dataset.path), counted(unsplit, "image"))
    return [(image, uri, image.split) for image, uri in located if image.split]


def _split_by_hash(image_id: str, settings: PrepareSettings) -> str:
    fraction = hash_fraction(image_id, "split")
    # Counted from opposite ends, so that changing one share leaves the other split alone.
    return "test" if fraction < settings.test_share else "val" if 1 - fraction <= settings.val_share else "train"


def _locate(dataset: Dataset, folder: str) -> list[tuple[AnnotatedImage, str]]:
    paths = _photos_by_name(folder)
    wanted = [image.file.strip().replace("\\", "/").removeprefix("./") for image in dataset.images]
    claims = Counter(map(files.name, set(wanted)))
    found = (_match(file, paths.get(files.name(file), []), claims[files.name(file)]) for file in wanted)
    matches = list(zip(dataset.images, found, strict=True))
    missing = [image.file or f"id {image.id}" for image, path in matches if path is None]
    if len(missing) > len(matches) / 2:
        raise InputError(
            f"{len(missing):,} of the {counted(len(matches), 'photo')} in {dataset.path} are not under {folder} "
            f"({', '.join(missing[:3])}). Say where they are with --images."
        )
    if missing:
        log.warning("%s: %s not found: %s", dataset.path, counted(len(missing), "photo"), ", ".join(missing[:3]))
    resolve_file = files.resolver()
    return [(image, file_uri(resolve_file(path))) for image, path in matches if path]


def _photos_by_name(folder: str) -> dict[str, list[str]]:
    paths = defaultdict(list)
    for info in files.walk(folder, lambda path, error: None):
        if is_image_name(info.path):
            paths[files.name(info.path)].append(info.path)
    return paths


def _match(file: str, namesakes: list[str], claims: int) -> str | None:
    candidates = [path for path in namesakes if path.endswith("/" + file.lstrip("/"))]
    # The photo may have moved to another folder, unless a namesake there could be another entry's.
    candidates = candidates or (namesakes if claims == 1 else [])
    if len(candidates) > 1:
        raise InputError(f"{file} could be {candidates[0]} or {candidates[1]}. Name the right folder with --images.")
    return candidates[0] if candidates else None
