"""One step of training, in mixed precision, over all the workers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ray_caption.config.settings import TrainSettings
from ray_caption.models.devices import autocast
from ray_caption.training.loop import collectives
from ray_caption.training.loop.batches import Batch, summed_loss
from ray_caption.training.loop.cpu_kernels import speed_up_linear_layers


def make_optimizer(trained: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    if settings.optimizer == "rmsprop":
        return torch.optim.RMSprop(trained.parameters(), foreach=True)
    return torch.optim.Adam(trained.parameters(), betas=settings.betas, fused=True)


class TrainStep:
    """Forward, backward and update. DistributedDataParallel averages the gradients during the backward pass."""

    def __init__(
        self,
        decoder: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: TrainSettings,
        dtype: torch.dtype,
        smooths_labels: bool = True,
    ) -> None:
        self.network, self._ddp = decoder, collectives.wrap_in_ddp(decoder)
        self.optimizer, self._settings, self._dtype = optimizer, settings, dtype
        self._smoothing = settings.label_smoothing if smooths_labels else 0
        self._device = next(decoder.parameters()).device
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=dtype == torch.float16)
        if self._device.type == "cpu":
            speed_up_linear_layers(decoder, dtype)

    def __call__(self, batch: Batch, further_loss: Callable[[], Tensor] | None = None) -> Tensor:
        """Take one step on the mean per-word loss of all workers. Returns this worker's summed loss and its words."""
        words = torch.full((), float(len(batch.targets)), device=self._device)
        # Workers hold unequal numbers of words, so the mean of their own means would be another loss.
        # DDP divides the gradients by the number of workers, which leaves a division by all the words.
        mean_words = collectives.all_reduce_sum(words.clone()) / collectives.world_size()
        self.optimizer.zero_grad()
        with autocast(self._device, self._dtype):
            loss = summed_loss(self._ddp, batch, self._smoothing)
            further = further_loss() if further_loss else 0
        self.scaler.scale(loss / mean_words + further).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._ddp.parameters(), self._settings.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack([loss.detach(), words])

    @torch.no_grad()
    def weights_are_finite(self) -> bool:
        return bool(torch.stack([weights.sum() for weights in self.network.parameters()]).isfinite().all())
