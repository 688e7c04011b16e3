"""A training batch, and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from ray_caption.models.compat import map_tensors
from ray_caption.models.decoders.attention import Rows
from ray_caption.models.decoders.interface import Topics
from ray_caption.models.devices import to_device
from ray_caption.text.vocabulary import END, START, Vocabulary
from ray_caption.training.loop.cpu_kernels import cross_entropy


class Batch(NamedTuple):
    """Images with all their captions. The captions share their image's grid, and are packed without padding."""

    grids: Tensor
    """Pixels, when the backbone is fine-tuned."""
    topics: Topics
    words: PackedSequence
    rows: Rows
    targets: Tensor
    weights: Tensor | None = None
    """Of each target's loss."""
    reward: float = 0.0


def encode_caption(words: Sequence[str], vocabulary: Vocabulary, max_words: int) -> list[int]:
    # A caption that is cut gets no END: it does not end there.
    return [START, *vocabulary.ids(words), END][: max_words + 2]


def make_batch(
    grids: Tensor,
    topics: Topics,
    captions_by_image: Sequence[Sequence[list[int]]],
    weights: Sequence[Sequence[float]] = (),
) -> Batch:
    """`weights`, if given, has one for each caption. Nothing here waits for the device."""
    width = max(map(len, captions_by_image))
    placed = [
        (image * width + place, caption)
        for image, captions in enumerate(captions_by_image)
        for place, caption in enumerate(captions)
    ]
    placed.sort(key=lambda entry: -len(entry[1]))
    words = pack_sequence([torch.tensor(caption[:-1]) for _, caption in placed])
    targets = pack_sequence([torch.tensor(caption[1:]) for _, caption in placed]).data
    slots = torch.tensor([slot for slot, _ in placed])

    def send(values: Tensor) -> Tensor:
        return to_device(values.numpy(), grids.device) if values.device != grids.device else values

    by_word = None
    if weights:
        by_caption = torch.tensor([weights[slot // width][slot % width] for slot, _ in placed], dtype=torch.float32)
        by_word = send(torch.cat([by_caption[:size] for size in words.batch_sizes.tolist()]))
    words = words._replace(data=send(words.data))
    return Batch(grids, map_tensors(send, topics), words, Rows(send(slots), width), send(targets), by_word)


def summed_loss(decoder: nn.Module, batch: Batch, label_smoothing: float) -> Tensor:
    """The cross-entropy of all the batch's words, plus the decoder's own penalty."""
    logits, penalty = decoder(batch.grids, batch.topics, batch.words, batch.rows)
    losses = cross_entropy(logits, batch.targets, label_smoothing)
    if batch.weights is not None:
        losses = losses * batch.weights
    return losses.sum() + penalty
