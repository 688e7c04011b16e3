"""The backbone on a CPU, through OpenVINO."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ray_caption.inference.int8 import FULL_WEIGHT, SAFE_WEIGHT, quantise
from ray_caption.models.backbone import Backbone
from ray_caption.models.backbone_files import BackboneFiles
from ray_caption.storage import files
from ray_caption.storage.documents import fingerprint

_GRAPH_VERSION = 1  # Raise it when `Backbone` or `quantise` computes something else.


def compile_backbone(
    source: BackboneFiles, precision: str, threads: int, calibration: bytes | None
) -> Callable[[NDArray[np.uint8]], Tensor]:
    openvino = import_openvino()
    core, calibration = openvino.Core(), calibration if precision == "int8" else None
    if precision == "bfloat16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise RuntimeError("this processor has no bfloat16")
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "ENABLE_CPU_PINNING": False,  # Every actor would choose the same cores.
    }
    recipe = [_GRAPH_VERSION, openvino.get_version(), source.spec.identity(), calibration and calibration.hex()]
    # A compiled form fits one kind of processor, and a cluster's nodes may share a home.
    processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    cached = _cache_folder() / f"{fingerprint(*recipe, precision, processor, _largest_weight())}.openvino"
    try:
        compiled = core.import_model(cached.read_bytes(), "CPU", options)
    except (OSError, RuntimeError):
        compiled = core.compile_model(_convert(source, calibration), "CPU", options)
        with suppress(OSError):  # A read-only home only costs time.
            files.write_bytes(str(cached.absolute()), compiled.export_model().getvalue())
    request = compiled.create_infer_request()
    return lambda pixels: torch.from_numpy(request.infer([pixels], share_outputs=True)[0]).half()


def import_openvino() -> Any:
    # OpenVINO reports each import to its makers, unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _largest_weight() -> int:
    return FULL_WEIGHT if torch.cpu._is_vnni_supported() else SAFE_WEIGHT


def _convert(source: BackboneFiles, calibration: bytes | None) -> Any:
    network: nn.Module = Backbone(source)
    if calibration:
        network = quantise(network, calibration, _largest_weight())
    shape = [source.spec.preprocessing.size] * 2 + [3]
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(2, *shape, dtype=torch.uint8)
        return import_openvino().convert_model(network, example_input=example, input=[-1, *shape])


def _cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAY_CAPTION_CACHE") or caches / "ray-caption")
