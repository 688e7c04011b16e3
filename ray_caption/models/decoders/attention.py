"""Attention, for many captions that share each image's cells or topics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Rows(NamedTuple):
    """Which image each row of a batch belongs to, so that no row needs its own copy of the image."""

    slots: Tensor
    """Each row's own place in a table of (images, width)."""
    width: int

    @classmethod
    def evenly(cls, images: int, rows: int, device: torch.device) -> "Rows":
        return cls(torch.arange(rows, device=device), rows // images)

    def first(self, count: int) -> "Rows":
        return Rows(self.slots[:count], self.width)

    def over_time(self, sizes: Sequence[int]) -> "Rows":
        """The rows of all the steps of a packed sequence, whose step t has the first `sizes[t]` captions."""
        # One table for all the steps, or a GPU would launch two kernels for each.
        table = self.slots * len(sizes) + torch.arange(len(sizes), device=self.slots.device)[:, None]
        slots = torch.cat([table[time, :size] for time, size in enumerate(sizes)])
        return Rows(slots, self.width * len(sizes))

    @property
    def images(self) -> Tensor:
        return self.slots // self.width

    def times(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each row of (N, a) times its own image's matrix of (B, a, b)."""
        table = vectors.new_zeros(len(matrices) * self.width, vectors.shape[1]).index_copy(0, self.slots, vectors)
        return torch.bmm(table.view(len(matrices), self.width, -1), matrices).flatten(0, 1).index_select(0, self.slots)


class Scorer(nn.Module):
    """tanh(key + W hidden) w, the form of simNet's Eq. 16 and 17."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(hidden_size, width)
        self.weigh = nn.Linear(width, 1)

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        return self.weigh(torch.tanh(key + query))


class Attention(Scorer):
    """softmax(tanh(W values ⊕ W hidden) w), the form of simNet's Eq. 2-4, 6-8 and 10-12."""

    def __init__(self, value_size: int, hidden_size: int, width: int) -> None:
        super().__init__(hidden_size, width)
        self.key = nn.Linear(value_size, width)

    def forward(self, hidden: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """Attend from (N, d) over the images' (B, k, *). Returns the weighted sums and the weights (N, k)."""
        scores = self.score(self.query(hidden)[:, None], keys.index_select(0, rows.images))
        weights = scores.squeeze(2).softmax(dim=1)
        return rows.times(weights, values), weights
