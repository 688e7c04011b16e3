"""The `analyse` command: a run's scores, topics and gate, on stored features and without Ray."""

from dataclasses import dataclass

import numpy as np
import torch

from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import MODEL_FOLDER, RUN_FILE, TrainingRun
from ray_caption.artifacts.workdir import TopicSet, WorkDir
from ray_caption.config.settings import DecodingSettings
from ray_caption.datasets.corpus import SPLITS
from ray_caption.errors import InputError
from ray_caption.metrics.gates import GateStatistics
from ray_caption.metrics.scores import cider_by_image, interval, topic_quality
from ray_caption.models.captioning_model import CaptioningModel, topic_ids
from ray_caption.models.copying import Subjects
from ray_caption.models.devices import to_device
from ray_caption.notebook import ShownAsTable
from ray_caption.storage import files
from ray_caption.training.data.examples import load_examples
from ray_caption.training.loop.validation import GridReader
from ray_caption.training.runs.task_builder import stored_topics
from ray_caption.training.topics.naming import find_subjects


@dataclass(frozen=True)
class Analysis(ShownAsTable):
    """What `analyse` measured."""

    split: str
    upper_bound: bool
    """The topics came from the images' own captions."""
    cider: float
    cider_interval: tuple[float, float]
    topics: dict[str, float]
    """The precision, recall and F1 of the topics that the decoder saw, if it saw any."""
    gate_by_class: dict[str, float]
    """The mean weight of the topics' side, highest first. Empty for a model without a gate."""
    gate_by_word: dict[str, float]
    """The same, for the words written five times or more."""
    captions: dict[str, str]
    """By `image_id`."""


@torch.inference_mode()
def analyse(workdir: files.PathLike, *, name: str = "default", split: str = "val") -> Analysis:
    """Caption one split with a run's best model, and measure the captions, the topics and the gate.

    Args:
        workdir: A work folder.
        name: The run's name, as `train` was given it.
        split: "train", "val" or "test".

    Returns:
        CIDEr with its interval, the topics' precision and recall, the gate by word, and the captions.

    Raises:
        InputError: There is no such run, or the split is empty.
    """
    folder = WorkDir.open(workdir)
    run = TrainingRun.find(files.join(folder.run_folder(name), RUN_FILE))
    if run is None or not run.epochs:
        raise InputError(f"{workdir} has no trained run {name}. To list its runs: ray-caption status {workdir}")
    examples = load_examples(folder, TopicSet.load(folder.description_path("topics", run.topic_set)).features)
    images = examples.in_split(split)
    if not len(images):
        raise InputError(f"{workdir} has no images in the split {split}. The splits are {', '.join(SPLITS)}.")
    stored = load_model(files.join(folder.run_folder(name), MODEL_FOLDER))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = CaptioningModel.from_stored(stored).to(device)
    known, count = set(model.vocabulary.words), run.model.topics
    seen = [
        [word for word in ranked if word in known][:count] for ranked in stored_topics(folder, run.topic_set, examples)
    ]

    subjects = find_subjects(examples.store, stored.name_list) if stored.name_list else None

    captions: list[str] = []
    gates = GateStatistics(model)
    for batch, grids in GridReader(stored, examples.store, list(examples.versions), device).batches(images):
        topics = torch.tensor([topic_ids(model.vocabulary, seen[image], count) for image in batch])
        own = subjects and Subjects(*(to_device(column[batch], device) for column in subjects))
        decoded = model.caption(grids, DecodingSettings(), topics.to(device), own)
        captions += (best for best, *_ in model.texts(decoded, DecodingSettings()))
        gates.add(decoded.encoded[0], decoded.found.tokens[:, 0])

    references = [examples.images[image].captions for image in images]
    scores = cider_by_image(captions, references)
    quality = topic_quality([seen[image] for image in images], references, model.topic_words)
    return Analysis(
        split=split,
        upper_bound=stored.description.extractor.upper_bound,
        cider=float(np.mean(scores)),
        cider_interval=interval(scores),
        topics=quality if run.model.sees_topics else {},
        gate_by_class=gates.by_class(),
        gate_by_word=gates.by_word(),
        captions={examples.images[image].image_id: text for image, text in zip(images, captions, strict=True)},
    )
