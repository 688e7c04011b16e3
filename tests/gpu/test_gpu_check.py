"""`make gpu-check`, as on a machine that has PyTorch, timm, pyarrow, Pillow and pydantic, and nothing else of ours."""

import subprocess
import sys

import pytest

from benchmarks import gpu
from ray_caption.artifacts.model_folder import load_model
from ray_caption.captioners import predictors

BARE = """
import runpy, sys
absent = "ray openvino boto3 botocore rich typer chardet pillow_heif urllib3 requests lxml matplotlib optuna"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_it_runs_on_a_bare_machine(request):
    done = subprocess.run([sys.executable, "-c", BARE], cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(", ok") == 10 and "train / textbook loop" in done.stdout


@pytest.mark.parametrize("name", gpu.SHALLOW)
def test_it_notices_grids_that_go_to_the_wrong_images(name, monkeypatch):
    def mixed_up(source, *_):
        encode = gpu.torch_encoder(source, gpu.CPU, gpu.torch.float32)
        return lambda pixels: encode(pixels).flip(0)

    monkeypatch.setattr(predictors, "grid_encoder", mixed_up)
    model = load_model(name)
    found = gpu.check_inference(model, gpu.random_backbone(model, gpu.SHALLOW[name]), gpu.Bench(gpu.CPU, 1, 4, 1))
    assert any(nearness < least for _, nearness, least in found)
