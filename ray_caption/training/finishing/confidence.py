"""Fitting a model's confidence estimate. A caption counts as fitting if its CIDEr is at least FITTING_CIDER."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ray_caption.artifacts.model_folder import StoredModel
from ray_caption.config.settings import DecodingSettings
from ray_caption.metrics.reward import CiderReward
from ray_caption.models.captioning_model import CaptioningModel, Decoded
from ray_caption.models.confidence import Confidence
from ray_caption.text.tokens import tokenize
from ray_caption.text.vocabulary import END
from ray_caption.training.data.stores import Indices
from ray_caption.training.data.task import TrainingTask
from ray_caption.training.loop.objectives import stored_inputs, words_to_learn
from ray_caption.training.loop.replay import Replay
from ray_caption.training.loop.validation import GridReader

FITTING_CIDER = 0.5
_MAX_STORED_IMAGES, _MAX_PHOTOS = 16_000, 2_000
_MAX_CLUSTERS, _IMAGES_PER_CLUSTER, _CLUSTERING_ROUNDS = 512, 8, 10
_UNFAMILIAR_SHARES = (0.005, 0.1)
"""The validation images' quantiles of familiarity between which the damping goes from total to none."""


@torch.inference_mode()
def fit_confidence(stored: StoredModel, task: TrainingTask) -> bytes:
    """The content of the model's confidence file. The task must have validation images."""
    model = CaptioningModel.from_stored(stored)
    reader = GridReader(stored, task.store, task.uris, torch.device("cpu"))
    training = task.training[: _MAX_PHOTOS if reader.reads_photos else _MAX_STORED_IMAGES]
    pooled = torch.cat([grids.mean(dim=1) for _, grids in reader.batches(training)])
    # What was replayed is still known, so the start's estimate goes on holding there.
    replay = Replay.of(task, torch.device("cpu")) if task.run.train.replay else None
    mean = replay.confidence.mean if replay else pooled.mean(dim=0)
    centroids, surprisal = _cluster(F.normalize(pooled - mean)), _word_surprisal(model, task, training)
    if replay:
        centroids = torch.cat([centroids, replay.confidence.centroids])[: 2 * _MAX_CLUSTERS]
    if replay and not task.replays_a_stand_in:
        inherited = replay.confidence.word_surprisal[: len(replay.start.vocabulary)]
        surprisal[: len(inherited)] = inherited
    known = {"mean": mean, "centroids": centroids.half(), "word_surprisal": surprisal}
    signals, ciders = _validate(model, Confidence(known), task, training, reader)
    labels = (ciders >= FITTING_CIDER).float()
    low, high = signals[:, 0].quantile(torch.tensor(_UNFAMILIAR_SHARES))
    familiar = torch.stack([torch.minimum(low, high - 0.05), high])  # A few images can give two equal quantiles.
    familiar = replay.confidence.familiar if replay else familiar
    if replay and not task.replays_a_stand_in:
        more_signals, more_labels = _judged_by_the_start(model, Confidence(known), replay, not reader.reads_photos)
        signals, labels = torch.cat([signals, more_signals]), torch.cat([labels, more_labels])
    weights, bias = _logistic_regression(signals, labels)
    return Confidence(known | {"weights": weights, "bias": bias, "familiar": familiar}).to_bytes()


def _signals(
    model: CaptioningModel, confidence: Confidence, grids: Tensor, decoded: Decoded, is_frozen: bool
) -> Tensor:
    seen = model.words_seen(model.topic_evidence(grids if is_frozen else None), len(grids))
    return confidence.signals(grids, decoded.found, seen, model.agreement(decoded)).nan_to_num(neginf=0)


def _judged_by_the_start(
    model: CaptioningModel, confidence: Confidence, replay: Replay, is_frozen: bool
) -> tuple[Tensor, Tensor]:
    """The signals of made-up images, each with the start's probability that its own caption fits."""
    signals, labels = [], []
    for grids, before, after in replay.side_by_side(model):
        signals.append(_signals(model, confidence, grids, after, is_frozen))
        labels.append(replay.confidence.undamped(_signals(replay.start, replay.confidence, grids, before, True)))
    return torch.cat(signals), torch.cat(labels)


def _cluster(directions: Tensor) -> Tensor:
    """Spherical k-means. The images come in a random order, so the first few serve as the start."""
    count = max(1, min(_MAX_CLUSTERS, len(directions) // _IMAGES_PER_CLUSTER))
    centroids = directions[:count]
    for _ in range(_CLUSTERING_ROUNDS):
        nearest = (directions @ centroids.T).argmax(dim=1)
        centroids = F.normalize(centroids.index_add(0, nearest, directions))
    return centroids


def _word_surprisal(model: CaptioningModel, task: TrainingTask, images: Indices) -> Tensor:
    captions = (words for image in images for words in words_to_learn(task, image, model))
    ids = [word for words in captions for word in (*model.vocabulary.ids(words), END)]
    counts = torch.tensor(ids).bincount(minlength=len(model.vocabulary)) + 1
    return -(counts / counts.sum()).log()


def _validate(
    model: CaptioningModel,
    confidence: Confidence,
    task: TrainingTask,
    training: Indices,
    reader: GridReader,
) -> tuple[Tensor, Tensor]:
    """The signals and the CIDEr of each image's caption."""
    # Words are weighed by the training images, so that a score means the same however few images validate.
    cider = CiderReward(list(map(tokenize, task.captions[image])) for image in training)
    signals, ciders = [], []
    for images, grids in reader.batches(task.validation):
        decoded = model.caption(grids, DecodingSettings(), *stored_inputs(task, images, model))
        signals.append(_signals(model, confidence, grids, decoded, not reader.reads_photos))
        for image, (best, *_) in zip(images, model.texts(decoded, DecodingSettings()), strict=True):
            ciders += cider([tokenize(best)], list(map(tokenize, task.captions[image])))
    return torch.cat(signals), torch.tensor(ciders)


def _logistic_regression(signals: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and bias, by Newton's method. A unit Gaussian prior keeps them finite when the images are few."""
    centre, scale = signals.mean(dim=0), signals.std(dim=0, correction=0).clamp_min(1e-2)
    inputs = F.pad((signals - centre) / scale, (0, 1), value=1)
    fitted, prior = torch.zeros(inputs.shape[1]), torch.eye(inputs.shape[1])
    for _ in range(20):
        predicted = torch.sigmoid(inputs @ fitted)
        gradient = inputs.T @ (predicted - labels) + fitted
        hessian = (inputs.T * predicted * (1 - predicted)) @ inputs + prior
        fitted = fitted - torch.linalg.solve(hessian, gradient)
    weights = fitted[:-1] / scale
    return weights, fitted[-1] - weights @ centre
