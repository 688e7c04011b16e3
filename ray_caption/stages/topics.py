"""The `topics` command."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_caption.batch.runs import next_run_id
from ray_caption.data.corpus import hash_fraction
from ray_caption.data.tokens import tokenize
from ray_caption.data.topic_words import choose_topic_words
from ray_caption.distributed.scope import ray_scope
from ray_caption.distributed.topics import learn_topics_on_cluster
from ray_caption.learning.topics import TopicResult, TopicTask, topic_quality
from ray_caption.progress import meter
from ray_caption.settings import TopicSettings, parse
from ray_caption.stages.examples import Examples, load_examples
from ray_caption.stages.workdir import TopicSet, WorkDir
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.tables import PartTable, list_column

_SCORED_TOPICS = 5


@dataclass(frozen=True)
class TopicSummary:
    words: list[str]
    scores: dict[str, dict[str, float]]
    """For `train` (out of fold) and `val`: the precision, recall and F1 of each image's best five topics."""


def topics(workdir: files.PathLike, **settings: Any) -> TopicSummary:
    """Choose the topic words, train their extractor, and store each image's topics."""
    chosen = parse(TopicSettings, settings)
    folder = WorkDir.open(workdir)
    features_id = folder.require_latest("features")
    examples = load_examples(folder, features_id)
    topics_id = fingerprint(features_id, examples.fingerprint(), chosen.model_dump())
    table, description_path = folder.topics(topics_id), folder.description_path("topics", topics_id)
    with ray_scope(), lock.hold(table.folder):
        if (description := TopicSet.find(description_path)) is None:
            words = choose_topic_words([examples.images[i].captions for i in examples.in_split("train")], chosen.words)
            task = TopicTask(examples.store, _labels(examples, words), _folds(examples, chosen.folds), chosen)
            with meter("Topics", None, "steps") as shown:
                result = learn_topics_on_cluster(task, shown.update_of)
            examples.warn_of_unreadable()
            _write_topics(table, examples, words, result)
            files.write_bytes(folder.extractor_path(topics_id), result.extractor)
            splits = {split: examples.in_split(split) for split in ("train", "val")}
            scores = {
                split: topic_quality(result.best[images, :_SCORED_TOPICS], task.present[images])
                for split, images in splits.items()
                if len(images)
            }
            description = TopicSet(features=features_id, words=words, scores=scores)
            description.save(description_path)  # Last, as it marks the set as whole.
        folder.set_latest("topics", topics_id)
    return TopicSummary(description.words, description.scores)


def _labels(examples: Examples, words: list[str]) -> NDArray[np.bool_]:
    columns = {word: column for column, word in enumerate(words)}
    present = np.zeros((len(examples.images), len(words)), np.bool_)
    for row, image in zip(present, examples.images, strict=True):
        row[[columns[word] for caption in image.captions for word in tokenize(caption) if word in columns]] = True
    return present


def _folds(examples: Examples, count: int) -> NDArray[np.int64]:
    training = sorted(examples.in_split("train"), key=lambda i: hash_fraction(examples.images[i].image_id, "fold"))
    folds = np.full(len(examples.images), count)
    folds[training] = np.arange(len(training)) % count
    return folds


def _write_topics(table: PartTable, examples: Examples, words: list[str], result: TopicResult) -> None:
    for left_by_a_killed_run in table.parts():
        files.delete(left_by_a_killed_run)
    run_id, each = next_run_id([table]), result.best.shape[1]
    columns = {
        "uri": list(examples.versions),
        "topics": list_column(pa.array(words).take(result.best.ravel()), each),
        "topic_scores": list_column(pa.array(result.probabilities.ravel()), each),
        "source_version": list(examples.versions.values()),
        "run_id": pa.repeat(run_id, len(examples.images)),
    }
    table.write_part(table.part_path(run_id, 0), pa.table(columns))
