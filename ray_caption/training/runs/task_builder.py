"""From a work folder and settings to what a training worker is given."""

from collections import Counter
from dataclasses import replace

import numpy as np
import safetensors.numpy

from ray_caption.artifacts.model_folder import ModelDescription, bundled_models
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.artifacts.workdir import TopicSet, WorkDir
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.errors import InputError
from ray_caption.models.captioning_model import topic_ids
from ray_caption.progress import log
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint
from ray_caption.text.slots import SLOTS
from ray_caption.text.subjects import subject_weights
from ray_caption.text.vocabulary import Vocabulary
from ray_caption.text.word_vectors import read_word_vectors
from ray_caption.training.data.examples import Examples, load_examples
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.runs.resume import MAY_CHANGE_FREELY, chosen_keys, kept_settings, place_phases, stored_run
from ray_caption.training.runs.start import Start, load_start, model_to_replay, recorded_start
from ray_caption.training.topics.naming import plan_copying, subjects_to_learn_from


def make_task(
    folder: WorkDir, asked: ModelSettings, settings: TrainSettings, run_folder: str | None = None
) -> tuple[TrainingTask, Examples]:
    """The task of a whole run, and the examples that it was made from. A trial gives its own `run_folder`."""
    run_folder, chosen = run_folder or folder.run_folder(settings.name), chosen_keys(asked, settings)
    places = [] if settings.overwrite else place_phases(run_folder, settings)
    begun = {place: run for place in places if (run := stored_run(place))}
    start = load_start(settings)
    if start and begun and (resumed := _with_replaced_start(folder, settings, start, begun)):
        examples, topics_id, start = resumed
    else:
        examples, topics_id = _latest_examples(folder, settings)
        if start and not settings.topic_set and all(run.topic_set != topics_id for run in begun.values()):
            topics_id = _topics_that_keep(start, folder, settings, examples, topics_id)
        if start and begun and _left_nothing_to_resume(begun, data_fingerprint(folder, examples, topics_id, start)):
            log.warning("%s or the data has changed during the first epoch, which starts again.", settings.start_from)
            begun, settings = {}, settings.model_copy(update={"overwrite": True})
    model, train = kept_settings([run for run in begun.values() if bool(run.train.start_from) == bool(start)])
    asked = asked.model_copy(update=model | asked.given())
    task = _build(folder, examples, topics_id, start, asked, settings.model_copy(update=train | settings.given()))
    return replace(task, folder=run_folder, run=task.run.model_copy(update={"chosen": chosen})), examples


def default_topics(folder: WorkDir, settings: TrainSettings) -> str:
    """The id of the topic set that a new run would train on."""
    examples, latest = _latest_examples(folder, settings)
    start = load_start(settings)
    return _topics_that_keep(start, folder, settings, examples, latest) if start else latest


def _latest_examples(folder: WorkDir, settings: TrainSettings) -> tuple[Examples, str]:
    """The examples, and the id of their topic set."""
    topics_id = settings.topic_set or folder.require_latest("topics", settings.start_from)
    features_id = _topic_set(folder, topics_id).features
    if not settings.topic_set and features_id != folder.latest("features"):
        raise InputError(f"The topics in {folder.path} are from other features. Run: ray-caption topics {folder.path}")
    return load_examples(folder, features_id), topics_id


def _topics_that_keep(start: Start, folder: WorkDir, settings: TrainSettings, examples: Examples, latest: str) -> str:
    """The start's own topics, in place of an extractor that has seen only the new images and so knows nothing else."""
    made = _topic_set(folder, latest)
    is_narrow = made.extractor.source in ("fcn", "rk", "knn") and not made.lender
    if not (settings.replay and start.model.confidence and is_narrow):
        return latest
    borrowed = folder.borrowed_topics_id(made.features, start.ancestor.id)
    try:
        _topic_set(folder, borrowed)
        stored_topics(folder, borrowed, examples)
    except InputError:
        log.warning("To forget less, first run: ray-caption extract %s --model %s", folder.path, settings.start_from)
        return latest
    log.info("The topics stay those of %s. For your own, which forget more: topic_set=%s", settings.start_from, latest)
    return borrowed


def _with_replaced_start(
    folder: WorkDir, settings: TrainSettings, named: Start, begun: dict[str, TrainingRun]
) -> tuple[Examples, str, Start] | None:
    """When a bundled name has come to mean other weights, a run goes on with the topics and words that it has."""
    place, first = next(iter(begun.items()))
    if not _starts_from_bundled(first) or first.train.start_from != settings.start_from:
        return None
    start = recorded_start(place, list(begun.values())[-1].model)
    if start is None or start.ancestor.id == named.ancestor.id or settings.topic_set not in (None, first.topic_set):
        return None
    examples = load_examples(folder, _topic_set(folder, first.topic_set).features)
    if first.data != data_fingerprint(folder, examples, first.topic_set, start):
        return None
    if named.description.backbone.id == start.description.backbone.id:  # Its clusters fit any model of that backbone.
        start = start._replace(model=replace(start.model, confidence=named.model.confidence))
    return examples, first.topic_set, start


def _left_nothing_to_resume(begun: dict[str, TrainingRun], data: str) -> bool:
    """Without a model, a checkpoint does not say which words its rows stand for. Only the same start can tell."""
    place, first = next(iter(begun.items()))
    is_changed = _starts_from_bundled(first) and first.data != data
    return is_changed and not first.epochs and recorded_start(place, first.model) is None


def _starts_from_bundled(run: TrainingRun) -> bool:
    return run.train.start_from in bundled_models()


def data_fingerprint(folder: WorkDir, examples: Examples, topics_id: str, start: Start | None) -> str:
    """Of all that a run learns from. A run resumes only while it stays the same."""
    return fingerprint(
        examples.fingerprint(), topics_id, folder.vocabulary().words, *([start.ancestor.id] if start else [])
    )


def _topic_set(folder: WorkDir, topics_id: str) -> TopicSet:
    topic_set = TopicSet.find(folder.description_path("topics", topics_id))
    if topic_set is None:
        raise InputError(
            f"{folder.path} has no topics {topics_id}. To list them, run: ray-caption status {folder.path}"
        )
    return topic_set


def _build(
    folder: WorkDir,
    examples: Examples,
    topics_id: str,
    start: Start | None,
    asked: ModelSettings,
    settings: TrainSettings,
) -> TrainingTask:
    topic_set, prepared = _topic_set(folder, topics_id), folder.vocabulary()
    if not prepared.words:
        raise InputError(f"The vocabulary of {folder.path} is empty. Prepare it again with a min_count of 1.")
    # Topics share the word embeddings, so each needs an id.
    words, nouns, names = [*prepared.words, *topic_set.words], prepared.nouns, prepared.names
    name_list = (start.name_list if start else None) or folder.name_list(topics_id)
    if name_list:
        words, nouns = [*words, *SLOTS], [*nouns, *SLOTS]
    if start:
        folder.check_model_reads(topic_set.features, start.description, start.ancestor.name)
        words, nouns = start.description.vocabulary + words, start.description.nouns + nouns
        names = start.description.names + names  # Of two spellings, the later one counts.
    architecture = start.architecture(asked) if start else asked.architecture()
    vocabulary = Vocabulary(list(dict.fromkeys(words)))
    training = examples.in_split("train")[: settings.max_images]  # The corpus is stored in a random order.
    captions = [[] if image.split == "test" else image.captions for image in examples.images]
    training_captions, copied_before = [captions[image] for image in training], start and start.description.copying
    description = ModelDescription(
        settings=architecture,
        backbone=folder.backbone(topic_set.features),
        channels=examples.store.shape[1],
        extractor=topic_set.extractor,
        training={"images": len(training), **settings.model_dump(exclude=MAY_CHANGE_FREELY), "topic_set": topics_id},
        scores={},
        topic_words=topic_set.words,
        vocabulary=vocabulary.words,
        nouns=list(dict.fromkeys(nouns)),
        names=list(dict.fromkeys(names)),
        teachers=prepared.teachers,
        datasets=Counter(examples.images[image].image_id.partition("/")[0] for image in training),
        started_from=start.ancestor if start else None,
        topics_from=topic_set.lender,
        copying=plan_copying(training_captions, name_list, copied_before) if name_list else None,
    )
    topics, given = stored_topics(folder, topics_id, examples), topic_set.extractor.given
    if not given and len(topics[0]) < min(architecture.topics, len(topic_set.words)):
        raise InputError(
            f"model.topics is {architecture.topics}, and {len(topics[0])} an image are stored. "
            f"Run: ray-caption topics {folder.path} --set keep={architecture.topics}"
        )
    weights = np.ones(len(captions))
    weights[training] = subject_weights(training_captions, settings.balance)
    data = data_fingerprint(folder, examples, topics_id, start)
    return TrainingTask(
        run=TrainingRun(data=data, topic_set=topics_id, model=architecture, train=settings),
        folder=folder.run_folder(settings.name),
        description=description,
        extractor=None if given else files.read_bytes(folder.extractor_path(topics_id)),
        store=examples.store,
        uris=[image.uri for image in examples.images],
        captions=captions,
        topics=np.array([topic_ids(vocabulary, ranked, architecture.topics) for ranked in topics]),
        weights=weights,
        training=training,
        validation=examples.in_split("val"),
        initial=start.decoder if start else None,
        replayed=model_to_replay(start, settings, training_captions) if start else None,
        name_list=name_list,
        subjects=subjects_to_learn_from(examples.store, name_list, training) if name_list else None,
    )


def stored_topics(folder: WorkDir, topics_id: str, examples: Examples) -> list[list[str]]:
    parts = folder.topics(topics_id).read(["uri", "source_version", "topics"])
    stored = {(row["uri"], row["source_version"]): row["topics"] for part in parts for row in part.to_pylist()}
    is_before_a_swap = TopicSet.load(folder.description_path("topics", topics_id)).swaps != examples.swaps
    if is_before_a_swap or any(stored.get(image) is None for image in examples.versions.items()):
        raise InputError(
            f"{folder.path} has new or changed images without topics. Run: ray-caption topics {folder.path}"
        )
    return [stored[image] for image in examples.versions.items()]


def first_embeddings(path: str, description: ModelDescription, seed: int) -> bytes:
    """Words that the file lacks start at random, at the scale of the others."""
    vocabulary, width = Vocabulary(description.vocabulary), description.settings.embedding_size
    vectors = read_word_vectors(files.resolve(path), vocabulary.words, width)
    log.info("%s has vectors for %d of the %d words", path, len(vectors), len(vocabulary.words))
    known = np.stack(list(vectors.values()))
    embeddings = np.random.default_rng(seed).normal(0, known.std(), (len(vocabulary), width)).astype(np.float32)
    embeddings[vocabulary.ids(vectors)] = known
    return safetensors.numpy.save({"embed.weight": embeddings})
