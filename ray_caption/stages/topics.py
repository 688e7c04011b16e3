"""The `topics` command."""

from dataclasses import dataclass
from typing import Any

from ray_caption.artifacts.migrations import topic_settings_to_hash
from ray_caption.artifacts.model_folder import ExtractorSpec, load_model_with_extractor
from ray_caption.artifacts.workdir import TopicSet, WorkDir
from ray_caption.captioners.own_names import names_for
from ray_caption.config.parsing import lists_settings, parse
from ray_caption.config.settings import TopicSettings
from ray_caption.datasets.topic_files import read_topics
from ray_caption.distributed.cluster.scope import ray_scope
from ray_caption.distributed.executors import Executor, RayExecutor
from ray_caption.errors import InputError
from ray_caption.notebook import ShownAsTable
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint
from ray_caption.training.data.examples import load_examples
from ray_caption.training.topics.topic_sets import (
    RankedTopics,
    choose_words,
    quality_by_split,
    rank_topics,
    write_topics,
)


@dataclass(frozen=True)
class TopicSummary(ShownAsTable):
    """What `topics` made."""

    id: str
    """The fingerprint, for `train.topic_set`."""
    words: list[str]
    scores: dict[str, dict[str, float]]
    """For `train` and `val`: the precision, recall and F1 of each image's best five topics."""
    upper_bound: bool


@lists_settings(TopicSettings)
def topics(workdir: files.PathLike, **settings: Any) -> TopicSummary:
    """Choose the topic words, make their extractor, and store each image's topics.

    Args:
        workdir: A work folder that has features from `extract`.

    Returns:
        The topic set's `id`, its `words`, and their `scores` on the training and validation images.

    Raises:
        InputError: The folder lacks features, or a file or a setting is wrong.
        TemporaryError: Storage or the cluster failed. Call it again.
    """
    return run_topics(workdir, parse(TopicSettings, settings), RayExecutor())


def run_topics(workdir: files.PathLike, settings: TopicSettings, executor: Executor) -> TopicSummary:
    settings, folder = _consistent(settings), WorkDir.open(workdir)
    features_id = folder.require_latest("features")
    examples = load_examples(folder, features_id)
    model, lender = None, None
    if settings.model:
        model = load_model_with_extractor(settings.model)
        folder.check_model_reads(features_id, model.description, settings.model)
        lender = model.description.as_ancestor(settings.model, model.id)
    given = read_topics(files.resolve(settings.file)) if settings.file else None
    own = [given.of(image.uri)[: settings.keep] for image in examples.images] if given else None
    words = model.description.topic_words if model else choose_words(examples, settings, own)

    # Files count by what they hold, not by where they lie.
    values = settings.model_dump(exclude={"file", "model", "word_list"})
    recipe = topic_settings_to_hash(values, TopicSettings().model_dump())
    topics_id = fingerprint(features_id, examples.fingerprint(), recipe, words, own, model and model.id)
    table, description_path = folder.topics(topics_id), folder.description_path("topics", topics_id)
    with ray_scope(), lock.hold(table.folder) as confirm_lock:
        description = TopicSet.find(description_path)
        if description is None:
            name_list = model.name_list if model else None
            if settings.source == "names":
                name_list = names_for(folder.backbone(features_id))
            if own:
                found = RankedTopics(own, [[1.0] * len(row) for row in own])
            else:
                found = rank_topics(examples, words, settings, model, executor.train_extractor)
            examples.warn_of_unreadable()
            confirm_lock()
            write_topics(table, examples, found)
            if found.extractor:
                files.write_bytes(folder.extractor_path(topics_id), found.extractor)
            if name_list:
                files.write_bytes(folder.names_path(topics_id), name_list.to_bytes())
            spec = ExtractorSpec(source=settings.source)
            if settings.source == "knn":
                spec.examples, spec.neighbours = len(examples.in_split("train")), settings.neighbours
            description = TopicSet(
                features=features_id,
                extractor=model.description.extractor if model else spec,
                words=words,
                scores=quality_by_split(examples, found.ranked, words),
                lender=lender,
                swaps=examples.swaps,
            )
            description.save(description_path)  # Last, as it marks the set as whole.
        folder.set_latest("topics", topics_id)
    return TopicSummary(topics_id, words, description.scores, description.extractor.upper_bound)


def _consistent(settings: TopicSettings) -> TopicSettings:
    asked = settings.given()
    clash = asked.keys() & {"source", "file", "word_list", "kind", "words"}
    if settings.model and clash:
        raise InputError(f"topics.model brings its own extractor and words. Leave out topics.{min(clash)}.")
    if settings.file and (asked.get("source", "file") != "file" or settings.word_list):
        raise InputError("topics.file gives each image's topics, so it goes with no other source or word list.")
    if settings.source == "file" and not settings.file:
        raise InputError("The topic source `file` needs the setting topics.file.")
    return settings.model_copy(update={"source": "file"}) if settings.file else settings
