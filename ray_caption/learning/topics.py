"""Training the topic extractor, and giving every image its topics.

An extractor flatters the images it trained on, and a decoder fed those topics learns to trust them too much. So there
is one extractor for each fold, which never sees that fold, and one for new images, which sees all. They are trained
side by side, as one wide layer, in the same passes over the grids.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from ray_caption.learning.grid_store import GridStore
from ray_caption.learning.schedule import set_one_cycle_rate
from ray_caption.learning.windows import ordered_windows, read_here, shuffled_windows, stream_batches
from ray_caption.models.devices import autocast, half_type
from ray_caption.models.topic_extractor import STORED_TOPICS, TopicExtractor, best_topics, noisy_or_loss
from ray_caption.settings import TopicSettings

_BATCH_SIZE = 32
_LEAST_STEPS = 200


@dataclass(frozen=True)
class TopicTask:
    store: GridStore
    present: NDArray[np.bool_]
    """(images, words): whether any caption of the image has the word."""
    folds: NDArray[np.int64]
    """Each training image's fold; `settings.folds` for the other images."""
    settings: TopicSettings


class TopicResult(NamedTuple):
    extractor: bytes
    best: NDArray[np.int64]
    probabilities: NDArray[np.float32]


def learn_topics(task: TopicTask, device: torch.device, on_progress: Callable[[int, int], None]) -> TopicResult:
    heads, words = task.settings.folds + 1, task.present.shape[1]
    extractors = _fit(task, device, on_progress)
    ranked = []
    windows = ordered_windows(np.arange(len(task.folds)), 2 * _BATCH_SIZE)
    with torch.inference_mode():
        for images, grids in stream_batches(task.store, windows, read_here, device):
            evidence = extractors(grids).view(len(images), heads, words).cpu()
            ranked.append(best_topics(evidence[np.arange(len(images)), task.folds[images]], STORED_TOPICS))
    probabilities, best = (torch.cat(column).numpy() for column in zip(*ranked, strict=True))
    last_head = {name: value[-words:].cpu().clone() for name, value in extractors.state_dict().items()}
    return TopicResult(safetensors.torch.save(last_head), best, probabilities)


def _fit(task: TopicTask, device: torch.device, on_progress: Callable[[int, int], None]) -> TopicExtractor:
    settings, (cells, channels) = task.settings, task.store.shape
    heads, words = settings.folds + 1, task.present.shape[1]
    training = np.flatnonzero(task.folds < settings.folds)
    sees = task.folds[:, None] != np.arange(heads)

    extractors = TopicExtractor(channels, heads * words)
    seen = [task.present[training[sees[training, head]]] for head in range(heads)]
    priors = np.concatenate([(labels.sum(axis=0) + 0.5) / (len(labels) + 1) for labels in seen])
    extractors.start_at_prior(torch.tensor(priors), cells)
    optimizer = torch.optim.Adam(extractors.to(device).parameters(), fused=True)

    dtype = torch.bfloat16 if half_type(device) == torch.bfloat16 else torch.float32  # float16 would need scaling.
    steps_each = math.ceil(len(training) / _BATCH_SIZE)
    epochs = max(settings.epochs, math.ceil(_LEAST_STEPS / steps_each))
    plans = (shuffled_windows(task.store, training, _BATCH_SIZE, (settings.seed, epoch)) for epoch in range(epochs))
    windows = [window for plan in plans for window in plan]
    for step, (images, grids) in enumerate(stream_batches(task.store, windows, read_here, device)):
        set_one_cycle_rate(optimizer, settings.learning_rate, step / (epochs * steps_each))
        present, counts = (torch.tensor(values[images], device=device) for values in (task.present, sees))
        with autocast(device, dtype):
            losses = noisy_or_loss(extractors(grids).view(len(images), heads, words), present[:, None])
        optimizer.zero_grad()
        (losses.sum(dim=2) * counts).mean().backward()
        optimizer.step()
        on_progress(step + 1, epochs * steps_each)
    return extractors


def topic_quality(best: NDArray[np.int64], present: NDArray[np.bool_]) -> dict[str, float]:
    """Precision, recall and F1 of the given topics against the topic words in the images' captions."""
    hits = float(np.take_along_axis(present, best, axis=1).sum())
    precision, recall = hits / best.size, hits / max(1, int(present.sum()))
    return {"precision": precision, "recall": recall, "f1": 2 * precision * recall / (precision + recall or 1)}
