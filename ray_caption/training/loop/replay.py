"""Keeping what a starting model knows, without its data: generative replay (Shin et al. 2017) with distillation.

A model's confidence estimate holds the cluster centres of its training images. Grids are made up around those, the
start captions them, and the new decoder learns to give each word the probability that the start gives it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.config.settings import DecodingSettings
from ray_caption.models.captioning_model import CaptioningModel, Decoded
from ray_caption.models.confidence import Confidence
from ray_caption.models.decoders.interface import Topics
from ray_caption.text.tokens import tokenize
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.data.windows import ordered_windows, read_in_process, stream_batches
from ray_caption.training.loop.batches import make_batch
from ray_caption.training.loop.objectives import draw_captions

_IMAGES_A_STEP, _TEMPERATURE = 32, 0.6
_SECOND_CENTRE, _NOISE = 0.5, 0.7
"""How far a made-up image lies from its centre, whose length is 1. Real images lie about as far."""
_SHARE_FOR_FULL_WEIGHT = 0.5
_SURVEYED_IMAGES, _BATCH, _COMPARED_BATCHES = 2000, 50, 10


class Replay:
    """The starting model, and those of its subjects that the new images do not show."""

    def __init__(self, start: StoredModel, task: TrainingTask, device: torch.device) -> None:
        assert start.confidence
        self.start = CaptioningModel.from_stored(start).to(device).requires_grad_(False)
        self.confidence = Confidence.from_bytes(start.confidence).to(device)
        # Where the new images lie, their captions hold. Replay there would teach the opposite.
        is_covered = torch.zeros(len(self.confidence.centroids), dtype=torch.bool, device=device)
        windows = ordered_windows(task.training[:_SURVEYED_IMAGES], _BATCH)
        for _, self._some_grids in stream_batches(task.store, windows, read_in_process, device):
            cosines, nearest = self.confidence.nearest_cluster(self._some_grids)
            is_covered[nearest[cosines >= self.confidence.familiar[1]]] = True
        self.centroids = self.confidence.centroids[~is_covered]
        # With the whole weight on a few last centres, their made-up images would overrule the real ones beside them.
        share_left = len(self.centroids) / len(is_covered)
        self._weight = task.run.train.replay * min(1, share_left / _SHARE_FOR_FULL_WEIGHT) ** 2

    @classmethod
    def of(cls, task: TrainingTask, device: torch.device) -> "Replay | None":
        """None if there is nothing to replay."""
        replay = cls(task.replayed, task, device) if task.replayed else None
        return replay if replay and len(replay.centroids) else None

    def loss(self, model: CaptioningModel, real_grids: Tensor) -> Tensor:
        """The weighted cross-entropy from the start's words to the model's, on a new batch of made-up images."""
        with torch.no_grad():
            grids = self.make_up(real_grids, _IMAGES_A_STEP)
            topics = self._topics(self.start, grids)
            captions = draw_captions(self.start.decoder, self.start.decoder.encode(grids, topics), 1, _TEMPERATURE)
            batch = make_batch(grids, topics, captions)
            wanted = self.start.decoder(grids, topics, batch.words, batch.rows).logits.float().softmax(dim=1)
            topics = self._topics(model, grids)
        model.decoder.eval()  # Without dropout, a model that has not moved has nothing to learn here.
        scores = model.decoder(grids, topics, batch.words, batch.rows).logits.float().log_softmax(dim=1)
        model.decoder.train()
        # The start's words come first in the vocabulary.
        return -self._weight * (wanted * scores[:, : wanted.shape[1]]).sum(dim=1).mean()

    def make_up(self, real_grids: Tensor, count: int) -> Tensor:
        """Real grids, each moved so that its mean lies near a centre. They lend their cells' spread."""
        device, mean = real_grids.device, self.confidence.mean

        def any_of(rows: Tensor) -> Tensor:
            return rows[torch.randint(len(rows), (count,), device=device)]

        direction = any_of(self.centroids)
        direction = direction + _SECOND_CENTRE * torch.rand(count, 1, device=device) * any_of(self.centroids)
        direction = F.normalize(direction + _NOISE * F.normalize(torch.randn_like(direction)))
        if self.start.copier:  # No cluster stands for a rare thing, so half the images are turned towards some name.
            names = F.normalize(any_of(self.start.copier.vectors[:-1]))[::2]
            pooled = direction[::2, -names.shape[1] :]
            pooled[:] = F.normalize(F.normalize(pooled) + names) * pooled.norm(dim=1, keepdim=True)
        grids = any_of(real_grids)
        offsets = grids.mean(dim=1) - mean
        return grids + (offsets.norm(dim=1, keepdim=True) * direction - offsets)[:, None]

    def side_by_side(self, model: CaptioningModel) -> Iterator[tuple[Tensor, Decoded, Decoded]]:
        """Batches of made-up grids, with the start's captions and the model's. They are the same in every call."""
        decoding = DecodingSettings()
        for seed in range(_COMPARED_BATCHES):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                grids = self.make_up(self._some_grids, _BATCH)
            before, after = (
                each.caption(grids, decoding, self._topic_words(each, grids)) for each in (self.start, model)
            )
            yield grids, before, after

    def _topic_words(self, model: CaptioningModel, grids: Tensor) -> Tensor:
        seeing = model if model.extractor else self.start
        return seeing.best_topic_ids(seeing.topic_evidence(grids))

    def _topics(self, model: CaptioningModel, grids: Tensor) -> Topics:
        return model.topics(self._topic_words(model, grids), model.copier.subjects(grids) if model.copier else None)


@torch.inference_mode()
def share_kept(stored: StoredModel, task: TrainingTask) -> float | None:
    """The share of made-up images for which the model's caption has half the nouns of the start's."""
    replay, model = Replay.of(task, torch.device("cpu")), CaptioningModel.from_stored(stored)
    if replay is None:
        return None
    other_words = set(replay.start.description.vocabulary).difference(replay.start.description.nouns)
    is_kept, decoding = [], DecodingSettings()
    for _, before, after in replay.side_by_side(model):
        for (old, *_), (new, *_) in zip(
            replay.start.texts(before, decoding), model.texts(after, decoding), strict=True
        ):
            nouns = set(tokenize(old)) - other_words or set(tokenize(old))
            is_kept.append(2 * len(nouns.intersection(tokenize(new))) >= len(nouns))
    return sum(is_kept) / len(is_kept)
