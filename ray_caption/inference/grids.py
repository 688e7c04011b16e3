"""Pixels to grids. `extract` and `caption` both come through here, so they see the same features."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_caption.models.backbone import Backbone
from ray_caption.models.backbone_files import BackboneFiles

_CPU_PIXELS_AT_ONCE = 8 * 224 * 224  # More falls out of a core's cache, and is slower.


class GridEncoder:
    def __init__(self, source: BackboneFiles, device: torch.device) -> None:
        self.device = device
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        self._backbone = Backbone(source).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        """float16 grids (B, k, channels) on the device, rounded as the stored ones are."""
        images = torch.from_numpy(pixels).to(self.device)
        at_once = max(1, _CPU_PIXELS_AT_ONCE // images.shape[1] ** 2) if self.device.type == "cpu" else len(images)
        return torch.cat([self._backbone(chunk).half() for chunk in images.split(at_once)])
