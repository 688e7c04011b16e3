"""The frozen network of Eq. 1: a CNN, as in the paper, or a vision transformer."""

import math
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.artifacts.recipe import EmbeddingKind
from ray_caption.errors import InputError
from ray_caption.models.transformers_weights import timm_weights


class Features(NamedTuple):
    """What a backbone sees in a batch of images."""

    cells: Tensor
    """(B, k, channels): a vector for each place in the image."""
    pooled: Tensor
    """(B, width): a transformer's vector for the whole image. A CNN has none, and the width is then 0."""

    def grids(self) -> Tensor:
        """What decoders and topic extractors read: each cell, followed by the pooled vector."""
        return torch.cat([self.cells, self.pooled[:, None].expand(-1, self.cells.shape[1], -1)], dim=2)

    def embedding(self, kind: EmbeddingKind) -> Tensor:
        """A unit vector for each image."""
        if kind == "joint":
            return F.normalize(self.pooled.float(), dim=1).half().float()  # Rounded, it compresses far better.
        return F.normalize(torch.cat([self.cells.float().mean(dim=1), self.pooled.float()], dim=1), dim=1)

    def half(self) -> "Features":
        return Features(self.cells.half(), self.pooled.half())


class Backbone(nn.Module):
    """A timm network that takes raw pixels and returns their features."""

    mean: Tensor
    std: Tensor

    def __init__(self, source: BackboneFiles) -> None:
        super().__init__()
        spec = source.spec
        self.network, self.size = _load_network(source), spec.preprocessing.size
        self.register_buffer("mean", 255 * torch.tensor(spec.preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.preprocessing.std).view(3, 1, 1))
        self.requires_grad_(False).eval()
        try:
            found = self.network.forward_features(torch.zeros(1, 3, self.size, self.size))
            self._leading_tokens, self._channels_last, self._side = _layout(self.network, found)
        except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
            raise InputError(f"The backbone {spec.name} makes no grid of {self.size} pixels: {error}") from None
        self._pooled_side = spec.grid or self._side
        if self._pooled_side > self._side:
            raise InputError(
                f"{spec.name} makes a grid of {self._side} x {self._side}, which cannot be pooled to {spec.grid}. "
                "Lower extract.grid, or raise extract.size."
            )

    def forward(self, pixels: Tensor) -> Features:
        """The pixels are uint8, (B, H, W, 3)."""
        # The permuted view is channels-last as it stands: nothing is copied.
        images = (pixels.permute(0, 3, 1, 2).type_as(self.mean) - self.mean) / self.std
        maps = found = self.network.forward_features(images)
        if self._leading_tokens is not None:
            maps = found[:, self._leading_tokens :].unflatten(1, (self._side, self._side))
        if self._channels_last:
            maps = maps.permute(0, 3, 1, 2)
        if self._pooled_side < self._side:
            maps = F.adaptive_avg_pool2d(maps, self._pooled_side)
        cells = maps.flatten(2).transpose(1, 2)
        pooled = self._pooled(found)
        return Features(cells, cells[:, 0, :0] if pooled is None else pooled)

    def _pooled(self, tokens: Tensor) -> Tensor | None:
        """The class token, or else what attention pooling makes of the tokens, as in SigLIP."""
        if self._leading_tokens:
            return tokens[:, 0]
        pool = getattr(self.network, "attn_pool", None) if self._leading_tokens == 0 else None
        return None if pool is None else pool(tokens)


def _load_network(source: BackboneFiles) -> Any:
    import timm  # Slow to import, and not needed once a compiled form is cached.

    spec = source.spec
    try:
        network: Any = timm.create_model(spec.architecture, pretrained=False, **spec.arguments)
        weights, places = timm_weights(safetensors.torch.load(source.weights)), getattr(network, "pos_embed", None)
        if isinstance(places, Tensor) and places.ndim == 3 and "pos_embed" in weights:
            cells = network.patch_embed.grid_size
            leading = places.shape[1] - math.prod(cells)
            weights["pos_embed"] = timm.layers.resample_abs_pos_embed(
                weights["pos_embed"].float(), cells, num_prefix_tokens=leading, antialias=False
            )
        _fit_classifier(network, weights)
        network.load_state_dict(weights, strict=True)
    except (RuntimeError, TypeError, AssertionError, safetensors.SafetensorError) as error:
        raise InputError(f"The weights of {spec.name} do not fit {spec.architecture}: {error}") from None
    return network


def _fit_classifier(network: Any, weights: dict[str, Tensor]) -> None:
    """CLIP's and DINO's checkpoints have another head than their architecture's default, or none. No grid needs it."""
    names = network.pretrained_cfg.get("classifier")
    key = f"{names if isinstance(names, str) else next(iter(names or ()), '')}.weight"
    own = network.state_dict().get(key)
    classes = len(weights[key]) if key in weights else 0
    if own is not None and len(own) != classes:
        network.reset_classifier(classes)


def _layout(network: nn.Module, found: Tensor) -> tuple[int | None, bool, int]:
    """The tokens before the cells (None for a map), whether channels come last, and the cells along one side."""
    if found.ndim == 4:
        channels_last = found.shape[1] == found.shape[2] != found.shape[3]
        return None, channels_last or getattr(network, "output_fmt", "") == "NHWC", found.shape[2]
    _, tokens, _ = found.shape
    side = math.isqrt(tokens - getattr(network, "num_prefix_tokens", 0))
    return tokens - side**2, True, side
