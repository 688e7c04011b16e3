"""From datasets to one corpus: find each photo, settle its split, and merge."""

import functools
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ray_caption.config.settings import PrepareSettings
from ray_caption.datasets.annotations.dataset import AnnotatedImage, Dataset
from ray_caption.datasets.copies import copies_across_splits
from ray_caption.datasets.photo_finder import PhotoFinder
from ray_caption.errors import InputError
from ray_caption.progress import counted, log
from ray_caption.storage import files
from ray_caption.text.subjects import subject_sizes

SPLITS = ("train", "val", "test")


@dataclass(slots=True)
class CorpusImage:
    """One row of the corpus. A new field would change every stored fingerprint."""

    image_id: str
    uri: str
    split: str
    captions: list[str]


def hash_fraction(text: str, purpose: str) -> float:
    """A number in [0, 1) that depends on the text alone. Different purposes give unrelated numbers."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{text}".encode()).digest()[:6]) / 2**48


def build_corpus(
    datasets: Sequence[tuple[Dataset, str]], settings: PrepareSettings
) -> tuple[list[CorpusImage], Counter[str]]:
    """Merge datasets, each given with the folder to search for its photos. Also counts what is left out, by cause."""
    by_uri: dict[str, CorpusImage] = {}
    stated: set[str] = set()  # The photos whose split a dataset states
    taken_ids, dropped, finder_for = set[str](), Counter[str](), functools.cache(PhotoFinder)
    for dataset, folder in datasets:
        located = _locate(dataset, finder_for(folder), folder if settings.images else _home(dataset))
        has_splits = any(image.split for image in dataset.images)
        dropped["without a caption"] += dataset.uncaptioned
        dropped += dataset.left_out
        dropped["not found"] += len(dataset.images) - len(located)
        for image, uri in located:
            split = image.split if has_splits else _split_by_hash(image.id, settings)
            if split is None:
                dropped["in no split"] += 1
                continue
            known = by_uri.get(uri)
            if known:
                known.captions += [caption for caption in image.captions if caption not in known.captions]
                # A stated split beats a hashed one. Between two of a kind, the one that holds the photo out wins.
                options = [(uri in stated, known.split), (has_splits, split)]
                _, known.split = max(options, key=lambda option: (option[0], SPLITS.index(option[1])))
                stated.update([uri] if has_splits else [])
                continue
            stated.update([uri] if has_splits else [])
            image_id, copy = f"{dataset.name}/{image.id}", 1
            while image_id in taken_ids:
                copy += 1
                image_id = f"{dataset.name}{copy}/{image.id}"
            taken_ids.add(image_id)
            by_uri[uri] = CorpusImage(image_id, uri, split, image.captions)
    _keep_copies_together(by_uri, stated)
    corpus = list(by_uri.values())
    if settings.max_train_images:
        corpus = _thin_common_subjects(corpus, settings.max_train_images)
        dropped["over max_train_images"] = len(by_uri) - len(corpus)
    return corpus, +dropped


def _keep_copies_together(by_uri: dict[str, CorpusImage], stated: set[str]) -> None:
    """A held-out photo whose copy is trained on would flatter every score. Only hashed splits are changed."""
    moved, conflicts = 0, []
    for uris in copies_across_splits({uri: image.split for uri, image in by_uri.items()}):
        fixed = {by_uri[uri].split: uri for uri in uris if uri in stated}
        # A copy's name is mostly the longer one, so that adding a copy seldom moves the original.
        original = min((by_uri[uri] for uri in uris), key=lambda image: (len(image.image_id), image.image_id))
        split = max(fixed, key=SPLITS.index, default=original.split)
        for image in (by_uri[uri] for uri in uris if uri not in stated):
            moved += image.split != split
            image.split = split
        if len(fixed) > 1:
            conflicts.append(" and ".join(fixed.values()))
    if moved:
        log.info("%s moved to the split of a copy", counted(moved, "photo"))
    if conflicts:
        log.warning(
            "the annotations put copies of %s in different splits, such as %s. Scores will be too high: "
            "give the copies one split, or remove them",
            counted(len(conflicts), "photo"),
            conflicts[0],
        )


def _thin_common_subjects(corpus: list[CorpusImage], most: int) -> list[CorpusImage]:
    """A subject keeps images in proportion to the square root of its size, or all. A higher `most` only adds images."""
    training = [image for image in corpus if image.split == "train"]
    sizes = subject_sizes([image.captions for image in training])
    ranks = {
        image.image_id: hash_fraction(image.image_id, "subject") * math.sqrt(size)
        for image, size in zip(training, sizes, strict=True)
    }
    left_out = set(sorted(ranks, key=ranks.__getitem__)[most:])
    return [image for image in corpus if image.image_id not in left_out]


def _home(dataset: Dataset) -> str:
    return dataset.path if dataset.name == "folder" else files.parent(dataset.path)


def _split_by_hash(image_id: str, settings: PrepareSettings) -> str:
    fraction = hash_fraction(image_id, "split")
    # Counted from opposite ends, so that changing one share leaves the other split alone.
    return "test" if fraction < settings.test_share else "val" if 1 - fraction <= settings.val_share else "train"


def _locate(dataset: Dataset, finder: PhotoFinder, home: str) -> list[tuple[AnnotatedImage, str]]:
    matches = list(zip(dataset.images, finder.uris(dataset, home), strict=True))
    missing = [image.file or f"id {image.id}" for image, uri in matches if uri is None]
    if len(missing) > len(matches) / 2:
        raise InputError(
            f"{len(missing):,} of the {counted(len(matches), 'photo')} in {dataset.path} are not under {finder.folder} "
            f"({', '.join(missing[:3])}). Say where they are with `images`."
        )
    if missing:
        log.warning("%s: %s not found: %s", dataset.path, counted(len(missing), "photo"), ", ".join(missing[:3]))
    return [(image, uri) for image, uri in matches if uri]
