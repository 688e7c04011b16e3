"""`make gpu-check`, as on a machine that has PyTorch, timm, pyarrow, Pillow and pydantic, and nothing else of ours."""

import subprocess
import sys

from ray_caption.artifacts.model_folder import bundled_models

BARE = """
import sys
absent = "ray openvino boto3 botocore rich typer chardet pillow_heif urllib3 requests lxml matplotlib optuna"
sys.modules.update(dict.fromkeys(absent.split()))
from benchmarks import gpu
"""
MIXED_UP = """
from ray_caption.captioners import predictors
real = predictors.grid_encoder
predictors.grid_encoder = lambda *how: lambda pixels, encode=real(*how): encode(pixels[::-1])
"""


def gpu_check(root, fault=""):
    return subprocess.run([sys.executable, "-c", f"{BARE}{fault}gpu.main()"], cwd=root, capture_output=True, text=True)


def test_it_runs_on_a_bare_machine(request):
    done = gpu_check(request.config.rootpath)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(", ok") == 5 * len(bundled_models()) and "train / textbook loop" in done.stdout


def test_it_fails_when_grids_go_to_the_wrong_images(request):
    done = gpu_check(request.config.rootpath, MIXED_UP)
    failed = {line.split(",")[0] for line in done.stdout.splitlines() if "FAILED" in line}
    assert (done.returncode, failed) == (1, set(bundled_models())) and "images/s" not in done.stdout
