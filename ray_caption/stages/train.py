"""The `train` command."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_caption.data.vocabulary import Vocabulary
from ray_caption.distributed.scope import ray_scope
from ray_caption.distributed.training import train_on_cluster
from ray_caption.errors import InputError
from ray_caption.learning.history import CHECKPOINT_FILE, MODEL_FOLDER, RUN_FILE, TrainingRun
from ray_caption.learning.task import TrainingTask
from ray_caption.models.folder import CALIBRATION_FILE, DESCRIPTION_FILE, WEIGHTS_FILE, ModelDescription
from ray_caption.progress import log, meter
from ray_caption.settings import ModelSettings, TrainSettings, differences, parse
from ray_caption.stages.calibration import add_calibration
from ray_caption.stages.examples import Examples, load_examples
from ray_caption.stages.workdir import FeatureSet, TopicSet, WorkDir
from ray_caption.storage import files, lock
from ray_caption.storage.documents import fingerprint

_MAY_CHANGE = {"name", "workers", "batch_size", "epochs", "patience", "precision", "overwrite"}
_WAY_ON = "Use another --name, or pass --overwrite."


@dataclass(frozen=True)
class TrainingSummary:
    model: str
    """The folder of the best epoch's model."""
    epochs: int
    best_epoch: int
    validation_cider: float | None


def train(workdir: files.PathLike, *, model: Mapping[str, Any] | None = None, **settings: Any) -> TrainingSummary:
    """Train a decoder on a work folder's grids and topics, or resume doing so. `model` holds the model's settings."""
    chosen, architecture = parse(TrainSettings, settings), parse(ModelSettings, model or {})
    task, examples = make_task(WorkDir.open(workdir), architecture, chosen)
    record = files.join(task.folder, RUN_FILE)
    with ray_scope(), lock.hold(task.folder):
        if chosen.overwrite:
            files.delete(files.join(task.folder, CHECKPOINT_FILE))
            for name in (DESCRIPTION_FILE, WEIGHTS_FILE, CALIBRATION_FILE):
                files.delete(files.join(task.folder, MODEL_FOLDER, name))
        run = _resume(task)
        run.save(record)
        if not run.finished:
            with meter("Training", None, "steps") as shown:
                train_on_cluster(task, shown.update_of, _log_epoch)
            examples.warn_of_unreadable()
            run = TrainingRun.load(record)
        add_calibration(files.join(task.folder, MODEL_FOLDER), [examples.images[i].uri for i in task.training])
    best = run.epochs[run.best_epoch - 1]
    return TrainingSummary(files.join(task.folder, MODEL_FOLDER), len(run.epochs), run.best_epoch, best.cider)


def make_task(folder: WorkDir, architecture: ModelSettings, settings: TrainSettings) -> tuple[TrainingTask, Examples]:
    topics_id = folder.require_latest("topics")
    topic_set = TopicSet.load(folder.description_path("topics", topics_id))
    if topic_set.features != folder.latest("features"):
        raise InputError(f"The topics in {folder.path} are from other features. Run: ray-caption topics {folder.path}")
    examples = load_examples(folder, topic_set.features)
    words = folder.vocabulary().words
    if not words:
        raise InputError(f"The vocabulary of {folder.path} is empty. Prepare it again with --set min_count=1.")
    # Topics share the word embeddings, so each needs an id.
    vocabulary = Vocabulary(list(dict.fromkeys([*words, *topic_set.words])))
    training = examples.in_split("train")
    description = ModelDescription(
        settings=architecture,
        backbone=FeatureSet.load(folder.description_path("features", topic_set.features)).backbone,
        channels=examples.store.shape[1],
        training={"images": len(training), **settings.model_dump(exclude={"name", "workers", "overwrite"})},
        scores={},
        topic_words=topic_set.words,
        vocabulary=vocabulary.words,
    )
    topics = _stored_topics(folder, topics_id, examples)
    task = TrainingTask(
        run=TrainingRun(data=fingerprint(examples.fingerprint(), topics_id, words), model=architecture, train=settings),
        folder=folder.run_folder(settings.name),
        description=description,
        extractor=files.read_bytes(folder.extractor_path(topics_id)),
        store=examples.store,
        captions=[[] if image.split == "test" else image.captions for image in examples.images],
        topics=np.array([vocabulary.ids(ranked[: architecture.topics]) for ranked in topics]),
        training=training,
        validation=examples.in_split("val"),
    )
    return task, examples


def _stored_topics(folder: WorkDir, topics_id: str, examples: Examples) -> list[list[str]]:
    parts = folder.topics(topics_id).read(["uri", "source_version", "topics"])
    stored = {(row["uri"], row["source_version"]): row["topics"] for part in parts for row in part.to_pylist()}
    if not all(map(stored.get, examples.versions.items())):
        raise InputError(
            f"{folder.path} has new or changed images without topics. Run: ray-caption topics {folder.path}"
        )
    return [stored[image] for image in examples.versions.items()]


def _resume(task: TrainingTask) -> TrainingRun:
    """The wanted run with the epochs that its folder already holds, if they belong together."""
    stored = TrainingRun.find(files.join(task.folder, RUN_FILE))
    has_checkpoint = files.stat(files.join(task.folder, CHECKPOINT_FILE)) is not None
    has_model = files.stat(files.join(task.folder, MODEL_FOLDER, DESCRIPTION_FILE)) is not None
    if stored is None or not (has_checkpoint or has_model):
        return task.run
    if stored.data != task.run.data:
        raise InputError(f"{task.folder} was trained on other images, captions or topics. {_WAY_ON}")
    before, now = (
        {**run.model.model_dump(), **run.train.model_dump(exclude=_MAY_CHANGE)} for run in (stored, task.run)
    )
    if changed := differences(before, now):
        raise InputError(f"{task.folder} was trained with {changed}. {_WAY_ON}")
    run = task.run.model_copy(update={"epochs": stored.epochs})
    if stored.epochs and not has_checkpoint and not run.finished:
        raise InputError(f"{task.folder} has lost its {CHECKPOINT_FILE}, so it cannot go on. {_WAY_ON}")
    return run


def _log_epoch(run: TrainingRun) -> None:
    epoch = run.epochs[-1]
    score = "no validation images" if epoch.cider is None else f"validation CIDEr {epoch.cider:.3f}"
    best = " (best)" if epoch.cider and run.best_epoch == len(run.epochs) else ""
    log.info(
        "Epoch %d/%d: loss %.3f, %s%s, %.0f s",
        len(run.epochs),
        run.train.epochs,
        epoch.loss,
        score,
        best,
        epoch.seconds,
    )
