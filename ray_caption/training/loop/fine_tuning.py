"""Training from pixels, with the backbone in the loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.errors import InputError
from ray_caption.models.backbone import Backbone
from ray_caption.models.decoders.interface import DecoderOutput

_MIN_CROP = 0.85


class WithBackbone(nn.Module):
    """A decoder that is trained on pixels in place of grids."""

    def __init__(self, backbone: Backbone, decoder: nn.Module, layers: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.decoder = backbone.to(memory_format=torch.channels_last), decoder
        for parameter in tuned_parameters(backbone, layers):
            parameter.requires_grad_()

    def train(self, mode: bool = True) -> "WithBackbone":
        super().train(mode)
        self.backbone.eval()  # A worker's few images would give batch norm poor statistics.
        return self

    def forward(self, pixels: Tensor, *rest: Any) -> DecoderOutput:
        return self.decoder(self.backbone(augment(pixels) if self.training else pixels).grids(), *rest)


def tuned_parameters(backbone: Backbone, layers: Sequence[str]) -> list[nn.Parameter]:
    """Those under the named layers; with none named, all that the grids depend on."""
    network = backbone.network.requires_grad_()
    with torch.enable_grad():
        backbone(torch.zeros(1, backbone.size, backbone.size, 3)).grids().sum().backward()
    # The classifier's head gets no gradient, and data-parallel workers would wait for one.
    named = {name: value for name, value in network.named_parameters() if value.grad is not None}
    network.requires_grad_(False).zero_grad()
    for layer in layers:
        if not any(f"{name}.".startswith(f"{layer}.") for name in named):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in named))
            raise InputError(f"The backbone has no layer {layer} to fine-tune. It has {known}.")
    starts = tuple(f"{layer}." for layer in layers) or ("",)
    return [value for name, value in named.items() if f"{name}.".startswith(starts)]


def augment(pixels: Tensor) -> Tensor:
    """A random crop of each of (B, H, W, 3), stretched back to size, and mirrored half the time."""
    count, device = len(pixels), pixels.device
    scales = torch.empty(count, 2, device=device).uniform_(_MIN_CROP, 1)
    shifts = (1 - scales) * torch.empty_like(scales).uniform_(-1, 1)
    scales[:, 0] *= torch.where(torch.rand(count, device=device) < 0.5, -1, 1)
    images = pixels.permute(0, 3, 1, 2)
    with torch.autocast(device.type, enabled=False):  # Half precision cannot tell neighbouring pixels' places apart.
        where = F.affine_grid(torch.cat([scales.diag_embed(), shifts[:, :, None]], 2), list(images.shape), False)
        return F.grid_sample(images, where, padding_mode="border", align_corners=False).permute(0, 2, 3, 1).contiguous()
