"""Additive attention, for many captions that share each image's cells or topics."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Rows(NamedTuple):
    """Which image each row of a batch belongs to, so that no row needs its own copy of the image."""

    slots: Tensor
    """Each row's own place in a table of (images, width)."""
    width: int

    @classmethod
    def evenly(cls, images: int, width: int, device: torch.device) -> "Rows":
        return cls(torch.arange(images * width, device=device), width)

    def first(self, count: int) -> "Rows":
        return Rows(self.slots[:count], self.width)

    @property
    def images(self) -> Tensor:
        return self.slots // self.width


class Attention(nn.Module):
    """softmax(tanh(W values ⊕ W hidden) w), the form of Eq. 2-4, 6-8 and 10-12."""

    def __init__(self, value_size: int, hidden_size: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(value_size, width)
        self.query = nn.Linear(hidden_size, width)
        self.weigh = nn.Linear(width, 1)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        return self.weigh(torch.tanh(key + query))

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """Attend from (N, width) over the images' (B, k, *). Returns the weighted sums and the weights (N, k)."""
        weights = self.score(query[:, None], keys.index_select(0, rows.images)).squeeze(2).softmax(dim=1)
        images, count, _ = values.shape
        table = weights.new_zeros(images * rows.width, count).index_copy(0, rows.slots, weights)
        sums = torch.bmm(table.view(images, rows.width, count), values)
        return sums.flatten(0, 1).index_select(0, rows.slots), weights
