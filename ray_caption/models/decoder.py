"""What a search needs from a decoder, once the images are encoded."""

from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

State = tuple[Tensor, ...]
"""Tensors with a row for each caption under way. Indexing them all alike reorders the captions."""

Encoded = TypeVar("Encoded")
"""Tuples of tensors with a row for each image."""


class Step(NamedTuple):
    log_probabilities: Tensor
    state: State
    attention: dict[str, Tensor]


class Decoder(Protocol[Encoded]):
    def encode(self, grids: Tensor, topics: Tensor) -> Encoded:
        """All the work that is done once an image."""

    def start(self, encoded: Encoded, width: int) -> State:
        """The first state of `width` captions an image; an image's rows lie together."""

    def step(self, encoded: Encoded, state: State, words: Tensor) -> Step:
        """Take each caption's last word, and predict the next."""
