"""The `prepare` command."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray_caption.artifacts.output_dataset import read_labelled
from ray_caption.artifacts.workdir import Words, WorkDir
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import PrepareSettings, TopicSettings
from ray_caption.datasets.annotations.dataset import Columns
from ray_caption.datasets.corpus import SPLITS, build_corpus, hash_fraction
from ray_caption.errors import InputError
from ray_caption.notebook import ShownAsTable
from ray_caption.storage import files, lock
from ray_caption.text.names import find_names
from ray_caption.text.tokens import tokenize
from ray_caption.text.topic_words import choose_topic_words, object_nouns
from ray_caption.text.vocabulary import Vocabulary

_ENOUGH_FOR_NOUNS = 200_000


@dataclass(frozen=True)
class CorpusSummary(ShownAsTable):
    """What `prepare` made."""

    images: dict[str, int]
    """By split."""
    captions: int
    words: int
    """The vocabulary's size."""
    known_share: float
    """Of the words in the training captions, the share that the vocabulary has."""
    topics: list[str]
    """The topic words that `topics` would choose by default."""
    dropped: dict[str, int]
    """The images that were left out, by cause."""
    names: list[str]
    """The words and phrases that keep their capitals."""
    teachers: list[str]
    """The models that wrote some or all of the captions, which are then model-labelled."""
    corrections: int
    """The images whose captions are people's corrections of an output."""


@lists_settings(PrepareSettings)
def prepare(
    datasets: files.PathLike | Sequence[files.PathLike], workdir: files.PathLike, **settings: Any
) -> CorpusSummary:
    """Read and merge annotated datasets into a work folder's corpus and vocabulary.

    Args:
        datasets: Annotation files, or folders that hold them.
        workdir: The work folder. It is made if need be.

    Returns:
        The number of `images` in each split, the size of the vocabulary, and what was `dropped` and why.

    Raises:
        InputError: A dataset cannot be read, most of its photos are missing, or a setting is wrong.
    """
    return run_prepare(workdir, parse(PrepareSettings, {**settings, "datasets": datasets}))


def run_prepare(workdir: files.PathLike, settings: PrepareSettings) -> CorpusSummary:
    if not settings.datasets:
        raise InputError("There is no dataset to prepare. Name one in prepare.datasets.")
    if settings.val_share + settings.test_share >= 1:
        raise InputError("val_share and test_share leave no images for training. Lower them.")
    if settings.images and not files.is_folder(files.resolve(settings.images)):
        fault = "is not a folder" if files.stat(files.resolve(settings.images)) else "does not exist"
        raise InputError(f"{settings.images} {fault}. Set `images` to the folder that holds the photos.")
    folder = WorkDir(files.resolve_writable(workdir))
    if not settings.overwrite:
        folder.check_corpus_is_ours()
    columns, found, teachers, corrected = Columns(settings.image_column, settings.caption_column), [], set(), set()
    for path in map(files.resolve, settings.datasets):
        labelled = read_labelled(path, columns, settings.only_corrections)
        found += [(dataset, _photo_folder(path, settings)) for dataset in labelled.datasets]
        teachers |= set(labelled.teachers)
        corrected |= labelled.corrected
    if settings.only_corrections and not corrected:
        raise InputError("`only_corrections` is for a caption output, and none of the datasets is one.")
    corpus, dropped = build_corpus(found, settings)
    del found, labelled
    # Features are stored in this order, and training reads them in runs of neighbours: mix them now.
    corpus.sort(key=lambda image: (SPLITS.index(image.split), hash_fraction(image.image_id, "order")))
    training = [image.captions for image in corpus if image.split == "train"]
    uses = Counter(word for captions in training for caption in captions for word in tokenize(caption))
    vocabulary = Vocabulary.from_counts(uses, settings.min_count)
    sample = training[:_ENOUGH_FOR_NOUNS]
    nouns = object_nouns(sample)
    names = find_names([caption for captions in sample for caption in captions])
    words = Words(
        min_count=settings.min_count,
        words=vocabulary.words,
        nouns=[noun for noun in nouns if uses[noun] >= settings.min_count],
        names=[name for name in names if all(uses[word] >= settings.min_count for word in tokenize(name))],
        teachers=sorted(teachers),
    )
    with lock.hold(folder.path):
        folder.save_corpus(corpus, words)
    sizes = Counter(image.split for image in corpus)
    captions = sum(len(image.captions) for image in corpus)
    return CorpusSummary(
        images={split: sizes[split] for split in SPLITS},
        captions=captions,
        words=len(vocabulary.words),
        known_share=sum(uses[word] for word in vocabulary.words) / max(1, uses.total()),
        topics=choose_topic_words(sample, TopicSettings().words, nouns),
        dropped=dict(dropped),
        names=words.names,
        teachers=words.teachers,
        corrections=sum(image.uri in corrected for image in corpus),
    )


def _photo_folder(named: str, settings: PrepareSettings) -> str:
    if settings.images:
        return files.resolve(settings.images)
    nearest = files.parent(named) if files.stat(named) else named
    # COCO's and Flickr8k's archives put the annotations in a folder beside the photos.
    beside_photos = files.name(nearest).lower() in ("annotations", "flickr8k_text")
    return files.parent(nearest) if beside_photos else nearest
