"""One step of training, in mixed precision, over all the workers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.learning import team
from ray_caption.learning.batches import Batch, summed_loss
from ray_caption.models.devices import autocast
from ray_caption.settings import TrainSettings


class Learner:
    def __init__(
        self, decoder: nn.Module, optimizer: torch.optim.Optimizer, settings: TrainSettings, dtype: torch.dtype
    ) -> None:
        self._decoder = team.share_gradients(decoder)
        self._optimizer, self._settings, self._dtype = optimizer, settings, dtype
        self._device = next(decoder.parameters()).device
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=dtype == torch.float16)
        if self._device.type == "cpu" and dtype == torch.bfloat16:
            for layer in decoder.modules():
                if isinstance(layer, nn.Linear):
                    _use_few_shapes(layer)

    def __call__(self, batch: Batch) -> Tensor:
        """Descend the mean loss a word over all workers' batches. Returns this worker's summed loss and its words."""
        words = torch.full((), float(len(batch.targets)), device=self._device)
        # Workers hold unequal numbers of words, so the mean of their own means would be another loss.
        words_each = team.add_up(words.clone()) / team.size()
        self._optimizer.zero_grad()
        with autocast(self._device, self._dtype):
            loss = summed_loss(self._decoder, batch, self._settings.label_smoothing)
        self._scaler.scale(loss / words_each).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._decoder.parameters(), self._settings.clip_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return torch.stack([loss.detach(), words])


def _use_few_shapes(layer: nn.Linear) -> None:
    """Round the rows up a little. A CPU compiles a bfloat16 kernel for each new shape, and batches vary in words."""

    def forward(values: Tensor) -> Tensor:
        rows = len(values)
        extra = -rows % (8 if rows < 256 else 32) if rows > 32 else 0
        padded = F.pad(values, (0, 0) * (values.ndim - 1) + (0, extra)) if extra else values
        outputs = F.linear(padded, layer.weight, layer.bias)
        return outputs[:rows] if extra else outputs

    layer.forward = forward  # type: ignore[method-assign,assignment]
