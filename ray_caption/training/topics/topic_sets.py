"""Making a topic set: its words, each image's topics, and how good they are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_caption.artifacts.batch_run import next_run_id
from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.config.settings import TopicSettings
from ray_caption.datasets.corpus import hash_fraction
from ray_caption.datasets.topic_files import read_word_list
from ray_caption.errors import InputError
from ray_caption.metrics.scores import topic_quality
from ray_caption.progress import counted, log, meter
from ray_caption.storage import files
from ray_caption.storage.tables import PartTable
from ray_caption.text.tokens import tokenize
from ray_caption.text.topic_words import choose_topic_words, frequent_words
from ray_caption.training.data.examples import Examples
from ray_caption.training.topics.extractor import OnProgress, TopicResult, TopicTask

_SCORED_TOPICS = 5


class RankedTopics(NamedTuple):
    ranked: list[list[str]]
    scores: list[list[float]]
    extractor: bytes | None = None


def choose_words(examples: Examples, settings: TopicSettings, own: list[list[str]] | None) -> list[str]:
    training = examples.in_split("train")
    captions = [examples.images[image].captions for image in training]
    if own:
        return sorted({word for image in training for word in own[image]})
    if not settings.word_list:
        return (choose_topic_words if settings.kind == "nouns" else frequent_words)(captions, settings.words)
    listed = read_word_list(files.resolve(settings.word_list))
    used = {word for texts in captions for text in texts for word in tokenize(text)}
    words = [word for word in listed if word in used]
    unused = [word for word in listed if word not in used]
    if not words:
        raise InputError(f"No word of {settings.word_list} is in a training caption, so none can be learned.")
    if unused:
        log.warning("left out %s that no training caption has, such as %s", counted(len(unused), "word"), unused[0])
    return words


def rank_topics(
    examples: Examples,
    words: list[str],
    settings: TopicSettings,
    model: StoredModel | None,
    train_extractor: Callable[[TopicTask, OnProgress], TopicResult],
) -> RankedTopics:
    counts = _counts(examples, words)
    if settings.source == "truth":
        best = [
            np.argsort(-row.astype(int), kind="stable")[: min(settings.keep, np.count_nonzero(row))] for row in counts
        ]
        return RankedTopics([[words[index] for index in row] for row in best], [[1.0] * len(row) for row in best])
    with meter("Topics", None, "steps") as shown:
        task = TopicTask(examples.store, counts, _folds(examples, settings.folds), settings, model)
        result = train_extractor(task, shown.update_of)
    return RankedTopics(
        [[words[index] for index in row] for row in result.best], result.probabilities.tolist(), result.extractor
    )


def _counts(examples: Examples, words: list[str]) -> NDArray[np.uint8]:
    columns = {word: column for column, word in enumerate(words)}
    counts = np.zeros((len(examples.images), len(words)), np.uint8)
    for row, image in zip(counts, examples.images, strict=True):
        used = [columns[word] for caption in image.captions for word in tokenize(caption) if word in columns]
        row[:] = np.bincount(np.array(used, int), minlength=len(words)).clip(max=255)
    return counts


def _folds(examples: Examples, count: int) -> NDArray[np.int64]:
    training = sorted(examples.in_split("train"), key=lambda i: hash_fraction(examples.images[i].image_id, "fold"))
    folds = np.full(len(examples.images), count)
    folds[training] = np.arange(len(training)) % count
    return folds


def quality_by_split(examples: Examples, ranked: list[list[str]], words: list[str]) -> dict[str, dict[str, float]]:
    quality = {}
    for split in ("train", "val"):
        images = examples.in_split(split)
        if len(images):
            best = [ranked[image][:_SCORED_TOPICS] for image in images]
            quality[split] = topic_quality(best, [examples.images[image].captions for image in images], words)
    return quality


def write_topics(table: PartTable, examples: Examples, found: RankedTopics) -> None:
    for left_by_a_killed_run in table.parts():
        files.delete(left_by_a_killed_run)
    run_id = next_run_id([table])
    # An unreadable image gets a row too, so that `caption.topics` can give it its error and go on.
    uris, none = [*examples.versions, *examples.unreadable], [None] * len(examples.unreadable)
    columns = {
        "uri": uris,
        "topics": pa.array([*found.ranked, *none], pa.list_(pa.string())),
        "topic_scores": pa.array([*found.scores, *none], pa.list_(pa.float32())),
        "source_version": [*examples.versions.values(), *none],
        "run_id": pa.repeat(run_id, len(uris)),
    }
    table.write_part(table.part_path(run_id, 0), pa.table(columns))
