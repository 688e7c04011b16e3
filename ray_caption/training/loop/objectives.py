"""What a step learns from: people's captions, or the model's own, weighed by how well they score."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ray_caption.config.settings import DecodingSettings
from ray_caption.metrics.reward import CiderReward
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.decoders.interface import Encoded, Searchable, Topics
from ray_caption.models.devices import autocast, to_device
from ray_caption.text.tokens import tokenize
from ray_caption.text.vocabulary import END, SPECIAL_TOKENS, START
from ray_caption.training.data.stores import Indices
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.batches import Batch, encode_caption, make_batch

Objective = Callable[[Indices, Tensor], Batch]
"""From some of the task's images and their grids to a batch."""


def topics_of(task: TrainingTask, images: Indices, model: CaptioningModel) -> Topics:
    """The stored topics of some of the task's images, on the model's device."""
    return Topics(to_device(task.topics[images], model.topic_ids.device))


class TeacherForcing:
    """Predict each word of the reference captions from the words before it."""

    def __init__(self, task: TrainingTask, model: CaptioningModel) -> None:
        self._task, self._model = task, model
        max_words = task.run.train.max_words
        self._captions = [[encode_caption(text, model.vocabulary, max_words) for text in own] for own in task.captions]

    def __call__(self, images: Indices, grids: Tensor) -> Batch:
        captions = [self._captions[image] for image in images]
        weights = [[self._task.weights[image]] * len(self._captions[image]) for image in images]
        return make_batch(grids, topics_of(self._task, images, self._model), captions, weights)


class SelfCritical:
    """Rennie et al. (CVPR 2017), with Luo's baseline (2020): the mean reward of the image's other samples."""

    def __init__(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> None:
        self._task, self._model, self._dtype = task, model, dtype
        # Without the end token in the reward, it would pay to stop on a fragment such as "with a".
        self._references = [[[*tokenize(text), SPECIAL_TOKENS[END]] for text in own] for own in task.captions]
        self._cider = CiderReward(self._references[image] for image in task.training)

    def __call__(self, images: Indices, grids: Tensor) -> Batch:
        decoder, samples = self._model.decoder, self._task.run.train.self_critical_samples
        topics = topics_of(self._task, images, self._model)
        decoder.eval()  # Also for the step: the model that learns must be the one that drew.
        with torch.no_grad(), autocast(grids.device, self._dtype):
            captions = draw_captions(decoder, decoder.encode(grids, topics), samples)
        rewards = np.array(list(map(self._rewards, images, captions)))
        baselines = (rewards.sum(axis=1, keepdims=True) - rewards) / (samples - 1)
        advantages = (rewards - baselines) * self._task.weights[images, None]
        return make_batch(grids, topics, captions, advantages.tolist())._replace(reward=rewards.mean())

    def _rewards(self, image: int, captions: list[list[int]]) -> list[float]:
        tokens = self._model.vocabulary.tokens
        spelled = [[tokens[word] for word in caption[1:]] for caption in captions]
        return self._cider(spelled, self._references[image])


def draw_captions(decoder: Searchable[Encoded], encoded: Encoded, count: int) -> list[list[list[int]]]:
    """`count` captions an image, each from START to its END, if it came to one.

    Unlike `sample`, this rules out no word. The gradient would push probability to words that are never drawn, and
    so never judged, until the model fell apart.
    """
    state = decoder.start(encoded, count)
    words = torch.full((len(state[0]),), START, device=state[0].device)
    drawn = [words]
    ended = words == END
    while len(drawn) <= DecodingSettings().max_words and not ended.all():
        scores, state, _ = decoder.step(encoded, state, words)
        # torch.multinomial is slower, and would raise on a NaN before the loop could explain it.
        shares = scores.exp().cumsum(dim=1)
        words = (shares[:, :-1] < torch.rand_like(shares[:, -1:]) * shares[:, -1:]).sum(dim=1)
        drawn.append(words)
        ended |= words == END
    by_image = torch.stack(drawn, dim=1).unflatten(0, (-1, count)).tolist()
    return [[row[: row.index(END) + 1] if END in row else row for row in rows] for rows in by_image]
