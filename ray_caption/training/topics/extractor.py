"""Making a topic extractor, and giving every image its topics.

An extractor flatters the images it trained on, and a decoder fed those topics learns to trust them too much. So there
is one extractor for each fold, which never sees that fold, and one for new images, which sees all. They are trained
side by side, as the heads of one wide layer, in the same passes over the grids.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.config.settings import TopicSettings
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.devices import autocast, half_type
from ray_caption.models.topic_extractor import (
    NeighbourExtractor,
    RankingExtractor,
    TopicExtractor,
    best_topics,
    noisy_or_loss,
    ranking_loss,
)
from ray_caption.training.data.stores import GridStore, Indices
from ray_caption.training.data.windows import ordered_windows, read_in_process, shuffled_windows, stream_batches
from ray_caption.training.loop.schedule import one_cycle, set_lr

_BATCH_SIZE = 32
_MIN_STEPS = 200
_USUAL_MAGNITUDE = 250

OnProgress = Callable[[int, int], None]
_Extractor = tuple[Callable[[Indices, Tensor], Tensor], dict[str, Tensor]]
"""What gives the evidence for some of the task's images, and the weights that serve new images."""


@dataclass(frozen=True)
class TopicTask:
    """All that the worker that trains a topic extractor is given."""

    store: GridStore
    counts: NDArray[np.uint8]
    """(images, words): how often the image's captions have the word."""
    folds: NDArray[np.int64]
    """Each training image's fold; `settings.folds` for the other images."""
    settings: TopicSettings
    model: StoredModel | None = None
    """A model whose extractor is used as it is."""

    @property
    def training(self) -> Indices:
        return np.flatnonzero(self.folds < self.settings.folds)


class TopicResult(NamedTuple):
    extractor: bytes
    best: NDArray[np.int64]
    probabilities: NDArray[np.float32]


def train_extractor(task: TopicTask, device: torch.device, on_progress: OnProgress) -> TopicResult:
    if task.model:
        evidence, weights = _load_extractor(task.model, device)
    elif task.settings.source == "knn":
        evidence, weights = _index_neighbours(task, device)
    else:
        evidence, weights = _fit(task, device, on_progress)
    with torch.inference_mode():
        batches = _in_order(task, np.arange(len(task.folds)), device)
        ranked = [best_topics(evidence(*batch).cpu(), task.settings.keep) for batch in batches]
    probabilities, best = (torch.cat(column).numpy() for column in zip(*ranked, strict=True))
    return TopicResult(safetensors.torch.save({k: v.cpu().clone() for k, v in weights.items()}), best, probabilities)


def _in_order(task: TopicTask, images: Indices, device: torch.device) -> Iterator[tuple[Indices, Tensor]]:
    return stream_batches(task.store, ordered_windows(images, 2 * _BATCH_SIZE), read_in_process, device)


def _load_extractor(model: StoredModel, device: torch.device) -> _Extractor:
    extractor = CaptioningModel.from_stored(model).to(device).extractor
    assert extractor is not None
    return lambda _, grids: extractor(grids), extractor.state_dict()


def _index_neighbours(task: TopicTask, device: torch.device) -> _Extractor:
    training, folds = task.training, torch.tensor(task.folds, device=device)
    sizes = task.store.shape[1], task.counts.shape[1], len(training), task.settings.neighbours
    extractor = NeighbourExtractor(*sizes).to(device)
    extractor.features[:] = torch.cat([F.normalize(grids.mean(1)) for _, grids in _in_order(task, training, device)])
    extractor.counts[:] = torch.tensor(task.counts[training])

    def evidence(images: Indices, grids: Tensor) -> Tensor:
        return extractor(grids, folds[images, None] == folds[training] if task.settings.folds > 1 else None)

    return evidence, {name: value.half() for name, value in extractor.state_dict().items()}


def _fit(task: TopicTask, device: torch.device, on_progress: OnProgress) -> _Extractor:
    settings, (cells, channels), training, present = task.settings, task.store.shape, task.training, task.counts > 0
    if settings.folds > 1:
        head_of, sees = task.folds, task.folds[:, None] != np.arange(settings.folds + 1)
    else:
        head_of, sees = np.zeros_like(task.folds), np.ones((len(task.folds), 1), np.bool_)
    heads, words, ranks = sees.shape[1], present.shape[1], settings.source == "rk"

    extractors = (RankingExtractor if ranks else TopicExtractor)(channels, heads * words)
    seen = [present[training[sees[training, head]]] for head in range(heads)]
    priors = np.concatenate([(labels.sum(axis=0) + 0.5) / (len(labels) + 1) for labels in seen])
    extractors.start_at_prior(torch.tensor(priors), 1 if ranks else cells)
    optimizer = torch.optim.Adam(extractors.to(device).parameters(), fused=True)

    def by_head(grids: Tensor) -> Tensor:
        # float16 would need its loss scaled.
        with autocast(device, torch.bfloat16 if half_type(device) == torch.bfloat16 else torch.float32):
            return extractors(grids).view(len(grids), heads, words)

    # A step of Adam moves a score by the rate times the cell's summed magnitude, which is ten times ResNet's in a ViT.
    magnitude = float(np.abs(task.store.select(training[:_BATCH_SIZE]).read()).sum(axis=2, dtype=np.float32).mean())
    peak_rate = settings.learning_rate * _USUAL_MAGNITUDE / max(magnitude, _USUAL_MAGNITUDE)
    steps_each = math.ceil(len(training) / _BATCH_SIZE)
    epochs = max(settings.epochs, math.ceil(_MIN_STEPS / steps_each))
    plans = (shuffled_windows(task.store, training, _BATCH_SIZE, (settings.seed, epoch)) for epoch in range(epochs))
    windows = [window for plan in plans for window in plan]
    for step, (images, grids) in enumerate(stream_batches(task.store, windows, read_in_process, device)):
        set_lr(optimizer, peak_rate * one_cycle(step / (epochs * steps_each)))
        labels, counted = (torch.tensor(values[images], device=device) for values in (present, sees))
        losses = (ranking_loss if ranks else noisy_or_loss)(by_head(grids), labels[:, None])
        optimizer.zero_grad()
        (losses.sum(dim=2) * counted).mean().backward()
        optimizer.step()
        on_progress(step + 1, epochs * steps_each)
    last_head = {name: value[-words:] for name, value in extractors.state_dict().items()}
    return lambda images, grids: by_head(grids)[np.arange(len(images)), head_of[images]], last_head
