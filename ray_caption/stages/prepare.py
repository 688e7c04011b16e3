"""The `prepare` command."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from ray_caption.data.annotations import Dataset, read_datasets
from ray_caption.data.corpus import SPLITS, build_corpus, hash_fraction
from ray_caption.data.vocabulary import Vocabulary
from ray_caption.errors import InputError
from ray_caption.settings import PrepareSettings, parse
from ray_caption.stages.workdir import Words, WorkDir
from ray_caption.storage import files, lock, tables


@dataclass(frozen=True)
class CorpusSummary:
    images: dict[str, int]
    """By split."""
    captions: int
    words: int


def prepare(
    datasets: files.PathLike | Sequence[files.PathLike], workdir: files.PathLike, **settings: Any
) -> CorpusSummary:
    """Read and merge annotated datasets into a work folder's corpus and vocabulary."""
    chosen = parse(PrepareSettings, {**settings, "datasets": datasets})
    if not chosen.datasets:
        raise InputError("There is no dataset to prepare. Name one in prepare.datasets.")
    if chosen.val_share + chosen.test_share >= 1:
        raise InputError("val_share and test_share leave no images for training. Lower them.")
    if chosen.images and not files.is_folder(files.resolve(chosen.images)):
        raise InputError(f"{chosen.images} is not a folder of images.")
    found = [
        (dataset, _photo_folder(path, dataset, chosen))
        for path in map(files.resolve, chosen.datasets)
        for dataset in read_datasets(path)
    ]
    corpus = build_corpus(found, chosen)
    # Features are stored in this order, and training reads them in runs of neighbours: mix them now.
    corpus.sort(key=lambda image: (SPLITS.index(image.split), hash_fraction(image.image_id, "order")))
    training_captions = [caption for image in corpus if image.split == "train" for caption in image.captions]
    vocabulary = Vocabulary.from_captions(training_captions, chosen.min_count)

    folder = WorkDir(files.resolve(workdir))
    with lock.hold(folder.path):
        Words(min_count=chosen.min_count, words=vocabulary.words).save(folder.vocabulary_path)
        tables.write_parquet(folder.corpus_path, pa.Table.from_pylist(list(map(asdict, corpus)), tables.CORPUS))
    sizes = Counter(image.split for image in corpus)
    captions = sum(len(image.captions) for image in corpus)
    return CorpusSummary({split: sizes[split] for split in SPLITS}, captions, len(vocabulary.words))


def _photo_folder(named: str, dataset: Dataset, settings: PrepareSettings) -> str:
    if settings.images:
        return files.resolve(settings.images)
    nearest = files.parent(named) if named == dataset.path else named
    # COCO's and Flickr8k's archives put the annotations in a folder beside the photos.
    beside_photos = files.name(nearest).lower() in ("annotations", "flickr8k_text")
    return files.parent(nearest) if beside_photos else nearest
