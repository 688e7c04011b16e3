"""What a step learns from: people's captions, or the model's own, weighed by how well they score."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ray_caption.config.settings import DecodingSettings
from ray_caption.metrics.reward import CiderReward
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.copying import Subjects
from ray_caption.models.decoders.interface import Encoded, Searchable
from ray_caption.models.devices import autocast, to_device
from ray_caption.models.namer import NO_NAME
from ray_caption.text.slots import put_slots
from ray_caption.text.tokens import tokenize, without_framing
from ray_caption.text.vocabulary import END, SPECIAL_TOKENS, START
from ray_caption.training.data.stores import Indices
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.batches import Batch, encode_caption, make_batch

Objective = Callable[[Indices, Tensor], Batch]
"""From some of the task's images and their grids to a batch."""


def stored_inputs(task: TrainingTask, images: Indices, model: CaptioningModel) -> tuple[Tensor, Subjects | None]:
    """The topic words and the subjects of some of the task's images, on the model's device."""
    device = model.topic_ids.device
    subjects = Subjects(*(to_device(column[images], device) for column in task.subjects)) if task.subjects else None
    return to_device(task.topics[images], device), subjects


def words_to_learn(task: TrainingTask, image: int, model: CaptioningModel) -> list[list[str]]:
    """An image's captions as its decoder should write them, which is with slots if it copies names."""
    captions, name = list(map(tokenize, task.captions[image])), _name_of(task, image)
    if task.run.train.drop_framing:
        captions = list(map(without_framing, captions))
    if model.copier is None or name == NO_NAME:
        return captions
    return [put_slots(words, model.copier.namer.names[name], model.copier.common) for words in captions]


def _name_of(task: TrainingTask, image: int) -> int:
    return task.subjects.names[image] if task.subjects else NO_NAME


class TeacherForcing:
    """Predict each word of the reference captions from the words before it."""

    def __init__(self, task: TrainingTask, model: CaptioningModel) -> None:
        self._task, self._model = task, model
        max_words = task.run.train.max_words
        self._captions = [
            [encode_caption(words, model.vocabulary, max_words) for words in words_to_learn(task, image, model)]
            for image in range(len(task.captions))
        ]

    def __call__(self, images: Indices, grids: Tensor) -> Batch:
        captions = [self._captions[image] for image in images]
        weights = [[self._task.weights[image]] * len(self._captions[image]) for image in images]
        topics = self._model.topics(*stored_inputs(self._task, images, self._model))
        return make_batch(grids, topics, captions, weights)


class SelfCritical:
    """Rennie et al. (CVPR 2017), with Luo's baseline (2020): the mean reward of the image's other samples."""

    def __init__(self, task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> None:
        self._task, self._model, self._dtype = task, model, dtype
        # Without the end token in the reward, it would pay to stop on a fragment such as "with a".
        self._references = [[[*tokenize(text), SPECIAL_TOKENS[END]] for text in own] for own in task.captions]
        self._cider = CiderReward(self._references[image] for image in task.training)

    def __call__(self, images: Indices, grids: Tensor) -> Batch:
        decoder, samples = self._model.decoder, self._task.run.train.self_critical_samples
        temperature = self._task.run.train.self_critical_temperature
        topics = self._model.topics(*stored_inputs(self._task, images, self._model))
        decoder.eval()  # Also for the step: the model that learns must be the one that drew.
        with torch.no_grad(), autocast(grids.device, self._dtype):
            captions = draw_captions(decoder, decoder.encode(grids, topics), samples, temperature)
        rewards = np.array(list(map(self._rewards, images, captions)))
        baselines = (rewards.sum(axis=1, keepdims=True) - rewards) / (samples - 1)
        advantages = (rewards - baselines) * self._task.weights[images, None]
        return make_batch(grids, topics, captions, advantages.tolist())._replace(reward=rewards.mean())

    def _rewards(self, image: int, captions: list[list[int]]) -> list[float]:
        tokens = self._model.vocabulary.tokens
        spelled = [[tokens[word] for word in caption[1:]] for caption in captions]
        if self._model.copier:
            name = _name_of(self._task, image)
            spelled = [" ".join(self._model.copier.spell(words, name)).lower().split() for words in spelled]
        return self._cider(spelled, self._references[image])


def draw_captions(
    decoder: Searchable[Encoded], encoded: Encoded, count: int, temperature: float = 1
) -> list[list[list[int]]]:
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
        shares = (scores / temperature).exp().cumsum(dim=1)
        words = (shares[:, :-1] < torch.rand_like(shares[:, -1:]) * shares[:, -1:]).sum(dim=1)
        drawn.append(words)
        ended |= words == END
    by_image = torch.stack(drawn, dim=1).unflatten(0, (-1, count)).tolist()
    return [[row[: row.index(END) + 1] if END in row else row for row in rows] for rows in by_image]
