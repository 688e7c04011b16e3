"""Pixels to features. `extract` and `caption` both come through here, so they see the same ones."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.openvino_backbone import compile_backbone
from ray_caption.errors import RayCaptionError
from ray_caption.models.backbone import Backbone, Features
from ray_caption.models.compat import compile_for_any_batch
from ray_caption.models.devices import float_type, to_device, type_name
from ray_caption.progress import log

GridEncoder = Callable[[NDArray[np.uint8]], Features]
"""From (B, H, W, 3) to float16 features on the device, rounded as the stored ones are."""


def grid_encoder(source: BackboneFiles, device_config: DeviceConfig, calibration: bytes | None = None) -> GridEncoder:
    """The fastest way that works here."""
    device, size = torch.device(device_config.device), source.spec.preprocessing.size
    on_cpu = device.type == "cpu"
    singles = on_cpu and device_config.serves_singles
    dtype = torch.float32 if on_cpu else float_type(device_config.precision, device)

    if on_cpu or device_config.compile:
        try:
            if on_cpu:
                fast = compile_backbone(source, device_config.precision, device_config.threads, calibration, singles)
            else:
                fast = torch_encoder(source, device, dtype, compiled=True)
            # Compilers put off much until the first call.
            fast(np.zeros((1 if singles else 2, size, size, 3), np.uint8))
            return fast
        except RayCaptionError:
            raise
        except Exception as error:  # Compilers raise anything.
            name, cause = "OpenVINO" if on_cpu else "torch.compile", " ".join(str(error).split())[:200]
            log.warning("%s failed, so the backbone runs in plain PyTorch, in %s: %s", name, type_name(dtype), cause)
    return torch_encoder(source, device, dtype)


def torch_encoder(
    source: BackboneFiles, device: torch.device, dtype: torch.dtype, compiled: bool = False
) -> GridEncoder:
    backbone = Backbone(source).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    forward = compile_for_any_batch(backbone) if compiled else backbone
    return torch.inference_mode()(lambda pixels: forward(to_device(pixels, device)).half())
