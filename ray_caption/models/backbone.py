"""The frozen CNN of Eq. 1."""

import safetensors.torch
import torch
from torch import Tensor, nn

from ray_caption.errors import InputError
from ray_caption.models.backbone_files import BackboneFiles


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, source: BackboneFiles) -> None:
        import timm  # Slow to import, and not needed once a compiled form is cached.

        super().__init__()
        spec = source.spec
        try:
            self.network = timm.create_model(spec.architecture, pretrained=False, **spec.arguments)
            self.network.load_state_dict(safetensors.torch.load(source.weights), strict=True)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"The weights of {spec.name} do not fit {spec.architecture}: {error}") from None
        self.register_buffer("mean", 255 * torch.tensor(spec.preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(spec.preprocessing.std).view(3, 1, 1))
        self.requires_grad_(False).eval()
        self.size = spec.preprocessing.size
        blank = torch.zeros(1, 3, self.size, self.size)
        maps = self.network.forward_features(blank)  # type: ignore[operator]
        if maps.ndim != 4 or getattr(self.network, "output_fmt", "NCHW") != "NCHW":
            raise InputError("This backbone gives no channels-first feature map. Use a CNN, such as a ResNet.")

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) to grids (B, k, channels)."""
        # The permuted view is channels-last as it stands: nothing is copied.
        images = (pixels.permute(0, 3, 1, 2).type_as(self.mean) - self.mean) / self.std
        maps = self.network.forward_features(images)  # type: ignore[operator]
        return maps.flatten(2).transpose(1, 2)
