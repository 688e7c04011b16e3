"""What a step learns from: people's captions, or the model's own, weighed by how well they score."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ray_caption.data.tokens import tokenize
from ray_caption.data.vocabulary import END, PAD, SPECIAL_TOKENS, START
from ray_caption.learning.batches import Batch, encode_caption, make_batch
from ray_caption.learning.grid_store import Indices
from ray_caption.learning.task import TrainingTask
from ray_caption.metrics.reward import CiderReward
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.devices import autocast
from ray_caption.models.sampling import sample
from ray_caption.settings import DecodingSettings

Lessons = Callable[[Indices, Tensor], Batch]
"""From some of the task's images and their grids to a batch."""


def imitation(task: TrainingTask, model: CaptioningModel) -> Lessons:
    most = task.run.train.max_words
    captions = [[encode_caption(text, model.vocabulary, most) for text in texts] for texts in task.captions]
    return lambda images, grids: make_batch(grids, torch.tensor(task.topics[images]), [captions[i] for i in images])


def self_criticism(task: TrainingTask, model: CaptioningModel, dtype: torch.dtype) -> Lessons:
    """Rennie et al. (CVPR 2017), with Luo's baseline (2020): the mean reward of the image's other samples."""
    count, tokens = task.run.train.self_critical_samples, model.vocabulary.tokens
    decoding = DecodingSettings(sample=True, alternatives=count - 1)
    # Without the end token in the reward, it would pay to stop on a fragment such as "with a".
    references = [[[*tokenize(text), SPECIAL_TOKENS[END]] for text in texts] for texts in task.captions]
    reward = CiderReward(references[image] for image in task.training)

    def lesson(images: Indices, grids: Tensor) -> Batch:
        topics = torch.tensor(task.topics[images], device=grids.device)
        seeds = torch.randint(2**62, images.shape).tolist()
        with torch.no_grad(), autocast(grids.device, dtype):
            encoded = model.decoder.eval().encode(grids, topics)
            drawn = sample(model.decoder, encoded, model.no_ending, decoding, seeds).tokens.tolist()
        model.decoder.train()
        captions = [[[START, *(word for word in row if word != PAD)] for row in rows] for rows in drawn]
        spelled = ([[tokens[word] for word in caption[1:]] for caption in own] for own in captions)
        rewards = np.array([reward(own, references[image]) for image, own in zip(images, spelled, strict=True)])
        others = (rewards.sum(axis=1, keepdims=True) - rewards) / (count - 1)
        return make_batch(grids, topics, captions, (rewards - others).tolist())._replace(reward=rewards.mean())

    return lesson
