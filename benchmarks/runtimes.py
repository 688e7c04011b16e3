"""ResNet-50 on one thread in PyTorch, OpenVINO and ONNX Runtime. First: pip install onnx onnxruntime

python -m benchmarks.runtimes
"""

import os
import tempfile
import timeit
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.pairs import take_turns
from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.captioners.encoding.grid_encoder import torch_encoder
from ray_caption.captioners.encoding.openvino_backbone import compile_backbone
from ray_caption.models.backbone import Backbone

PIXELS = np.random.default_rng(0).integers(256, size=(4, 224, 224, 3), dtype=np.uint8)


def onnx_runtime(backbone: Backbone, folder: str) -> dict[str, Callable[[np.ndarray], object]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime import quantization

    paths = {precision: f"{folder}/{precision}.onnx" for precision in ("float32", "int8")}
    torch.onnx.export(backbone, (torch.tensor(PIXELS),), paths["float32"], input_names=["pixels"], dynamo=False)
    samples = iter([{"pixels": PIXELS}, None])
    reader = SimpleNamespace(get_next=samples.__next__)
    quantization.quantize_static(
        *paths.values(), reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {
        name: onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for name, path in paths.items()
    }
    return {f"ONNX Runtime, {name}": lambda x, s=s: s.run(None, {"pixels": x}) for name, s in sessions.items()}


def main() -> None:
    torch.set_num_threads(1)
    model = load_model("resnet50")
    source = fetch_pinned_backbone(model.description.backbone)
    ways = {"PyTorch, float32": torch_encoder(source, torch.device("cpu"), torch.float32)}
    ways |= {f"OpenVINO, {name}": compile_backbone(source, name, 1, model.calibration) for name in ("float32", "int8")}
    with tempfile.TemporaryDirectory() as folder:
        ways |= onnx_runtime(Backbone(source), folder)
    take_turns(
        {name: lambda way=way: 20 / timeit.timeit(lambda: way(PIXELS), number=5) for name, way in ways.items()},
        5,
        "images/s",
    )


if __name__ == "__main__":
    main()
