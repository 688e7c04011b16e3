"""The backbone on a CPU, through OpenVINO."""

import fcntl
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ray_caption.artifacts.backbone_files import BackboneFiles
from ray_caption.batch.devices import is_transformer
from ray_caption.captioners.encoding.int8 import FULL_WEIGHT, SAFE_WEIGHT, linear_layers_as_convolutions, quantise
from ray_caption.models.backbone import Backbone, Features
from ray_caption.models.compat import cpu_has_bfloat16, cpu_has_vnni
from ray_caption.progress import log
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.local_cache import cache_folder, read_cached, write_cached

_PIXELS_AT_ONCE, _MAX_IMAGES_AT_ONCE = 2 * 224 * 224, 32
_GRAPH_VERSION = 5  # Raise it when `Backbone` or `quantise` computes something else.


def compile_backbone(
    source: BackboneFiles, precision: str, threads: int, calibration: bytes | None, serves_singles: bool = False
) -> Callable[[NDArray[np.uint8]], Features]:
    """Each form is compiled when it is first needed. With `serves_singles`, a lone image has one of its own."""
    openvino = import_openvino()
    core, calibration = openvino.Core(), calibration if precision == "int8" else None
    if precision == "bfloat16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise RuntimeError("this processor has no bfloat16")
    # Attention and a few layers stay out of int8. In float32 they take a third of a transformer's time.
    # A convolutional network has less to gain, and its grids move further.
    is_int8_transformer = calibration and is_transformer(source.spec.architecture)
    floats = "bf16" if precision == "bfloat16" or (is_int8_transformer and cpu_has_bfloat16()) else "f32"
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": floats,
        "ENABLE_CPU_PINNING": False,  # Every actor would choose the same cores.
    }
    recipe = [_GRAPH_VERSION, openvino.get_version(), source.spec.identity(), calibration and calibration.hex()]
    # A compiled form fits one kind of processor, and a cluster's nodes may share a home.
    processor = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    step = _images_at_once(source.spec.preprocessing.size)

    @functools.cache
    def request_for(images: int) -> Any:
        """A fixed shape compiles to faster code than a free one."""
        cached = f"{fingerprint(*recipe, floats, processor, _largest_weight(), images)}.openvino"

        def from_cache() -> Any:
            data = read_cached(cached)
            with suppress(RuntimeError):
                return data and core.import_model(data, "CPU", options)

        compiled = from_cache()
        if compiled is None:
            with _one_at_a_time(cache_folder()):
                compiled = from_cache()
                if compiled is None:
                    log.info("Compiling the backbone for this processor. That is done once, and can take a minute.")
                    compiled = core.compile_model(_convert(source, calibration, images), "CPU", options)
                    write_cached(cached, compiled.export_model().getvalue())
        return compiled.create_infer_request()

    def run(pixels: NDArray[np.uint8], images: int) -> Features:
        whole = pixels if len(pixels) == images else np.resize(pixels, (images, *pixels.shape[1:]))
        outputs = request_for(images).infer([whole], share_outputs=True).to_tuple()
        return Features(*(torch.from_numpy(output[: len(pixels)]) for output in outputs)).half()

    def encode(pixels: NDArray[np.uint8]) -> Features:
        if serves_singles and len(pixels) == 1:
            return run(pixels, 1)
        parts = [run(pixels[start : start + step], step) for start in range(0, len(pixels), step)]
        return Features(*map(torch.cat, zip(*parts, strict=True)))

    return encode


def _images_at_once(size: int) -> int:
    """A power of two, as batches are. Any other number would pad each batch's last run."""
    return min(2 ** max(0, round(math.log2(_PIXELS_AT_ONCE / size**2))), _MAX_IMAGES_AT_ONCE)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Converting takes several times the memory of running, so a node's other actors wait for the first one's work."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def import_openvino() -> Any:
    # OpenVINO reports each import to its makers, unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _largest_weight() -> int:
    return FULL_WEIGHT if cpu_has_vnni() else SAFE_WEIGHT


def _convert(source: BackboneFiles, calibration: bytes | None, images: int) -> Any:
    network: nn.Module = Backbone(source)
    if calibration:
        _use_sigmoid_gelu(network)
        network = quantise(network, calibration, _largest_weight())
        if not cpu_has_vnni():
            linear_layers_as_convolutions(network)
    size = source.spec.preprocessing.size
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(images, size, size, 3, dtype=torch.uint8)
        return import_openvino().convert_model(network, example_input=example, input=list(example.shape))


def _use_sigmoid_gelu(network: nn.Module) -> None:
    from timm.layers import GELUTanh

    for name, layer in list(network.named_modules()):
        if isinstance(layer, GELUTanh):
            network.set_submodule(name, _SigmoidGelu())


class _SigmoidGelu(nn.Module):
    """GELU's tanh form, written with 1 + tanh(x) = 2 sigmoid(2x). OpenVINO's own takes twice as long."""

    def forward(self, values: Tensor) -> Tensor:
        slope = 2 * math.sqrt(2 / math.pi)
        return values * torch.sigmoid(values * (slope + 0.044715 * slope * values * values))
