"""What a search and the training loop need from a decoder."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ray_caption.config.settings import TrainSettings
from ray_caption.models.decoders.attention import Rows
from ray_caption.text.vocabulary import PAD, START, UNKNOWN

State = tuple[Tensor, ...]
"""Tensors with a row for each caption under way. Indexing them all alike reorders the captions."""

Encoded = TypeVar("Encoded")
"""Tuples of tensors with a row for each image."""
_Read = TypeVar("_Read", contravariant=True)


class Topics(NamedTuple):
    """What a decoder is told that each image shows. It attends over one vector for each topic."""

    words: Tensor
    """(B, m): the ids of those that are words of its vocabulary. Their vectors are its own embeddings."""
    name: Tensor | None = None
    """(B, width): the vector of one more, which may be any name at all."""


class Step(NamedTuple):
    """What a decoder returns for one word."""

    log_probabilities: Tensor
    state: State
    attention: dict[str, Tensor]


class DecoderOutput(NamedTuple):
    """What a decoder returns under teacher forcing."""

    logits: Tensor
    penalty: Tensor | float = 0.0
    """Added to the summed loss."""


class Searchable(Protocol[_Read]):
    """What beam search needs. An ensemble offers only this."""

    def start(self, encoded: _Read, width: int) -> State:
        """The first state of `width` captions an image; an image's rows lie together."""

    def step(self, encoded: _Read, state: State, words: Tensor) -> Step:
        """Take each caption's last word, and predict the next."""


class Decoder(nn.Module, ABC, Generic[Encoded]):
    """A network that writes captions, and can be trained. It is `Searchable`.

    It is built from its settings (config/decoders.py), the width of a grid cell, the size of the vocabulary, and
    the width of `Topics.name`, which is 0 if it is given none.
    """

    embed: nn.Embedding
    """Of words and topics. `train.word_vectors` fills it."""
    word_weights: ClassVar[tuple[str, ...]]
    """The names of the weights that have a row for each word, and so grow with the vocabulary."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_name: nn.Module | None = None
        """Takes `Topics.name` to the width of the embeddings."""

    @abstractmethod
    def encode(self, grids: Tensor, topics: Topics) -> Encoded:
        """All the work that is done once an image."""

    @abstractmethod
    def start(self, encoded: Encoded, width: int) -> State: ...

    @abstractmethod
    def step(self, encoded: Encoded, state: State, words: Tensor) -> Step: ...

    @abstractmethod
    def forward(self, grids: Tensor, topics: Topics, words: PackedSequence, rows: Rows) -> DecoderOutput:
        """Teacher-forced logits, one row for each of `words.data`. `rows` places the captions, longest first."""

    def topic_vectors(self, topics: Topics) -> Tensor:
        """(B, topics, e). A name comes first."""
        words = self.embed(topics.words)
        if self.embed_name is None:
            return words
        return torch.cat([self.embed_name(topics.name).type_as(words)[:, None], words], dim=1)

    def warm_up(self, epochs: float, settings: TrainSettings) -> None:
        """Called before each step of a run from scratch, with the epochs done so far."""

    def start_from(self, initial: dict[str, Tensor]) -> None:
        """Take the weights that fit. Words that are new start as the unknown word, and share its probability."""
        own = self.state_dict()
        for name in own.keys() & initial.keys():
            value = initial[name].float()
            new = len(own[name]) - len(value)
            if name in self.word_weights and new > 0:
                row = value[UNKNOWN] - (math.log(new) if value.ndim == 1 else 0)
                value = torch.cat([value, row.expand(new, *row.shape)])
            if value.shape == own[name].shape:
                own[name].copy_(value)


@torch.inference_mode()
def replay(decoder: Searchable[Encoded], encoded: Encoded, tokens: Tensor) -> dict[str, Tensor]:
    """For one caption an image, (B, length): each kind of weights under which each token came, (B, length, n)."""
    state, words, steps = decoder.start(encoded, 1), torch.full_like(tokens[:, 0], START), defaultdict(list)
    for written in tokens.T:
        if (written == PAD).all():
            break
        _, state, attention = decoder.step(encoded, state, words)
        words = written
        for kind, weights in attention.items():
            steps[kind].append(weights.float())
    return {kind: torch.stack(weights, dim=1).cpu() for kind, weights in steps.items()}
