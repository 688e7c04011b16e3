"""A job on a small machine runs in the driver, and gives the rows that Ray gives."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ray_caption
from ray_caption.artifacts import backbone_files
from tests.support.local import rows_by_name
from tests.support.scenes import write_photos

PROGRAM = """
import sys, torch, ray_caption
torch.set_num_threads(9)
ray_caption.caption(*sys.argv[1:3], model=sys.argv[3], precision="float32")
ray_caption.estimate(sys.argv[1], model=sys.argv[3])
print("ray" in sys.modules, torch.get_num_threads())
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="this processor has a GPU beside it")
def test_it_imports_no_ray_and_gives_the_same_rows(ray_cluster, trained_model, tmp_path):
    write_photos(tmp_path / "photos", range(250))
    (tmp_path / "photos/broken.jpg").write_bytes(b"no image")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "photos", tmp_path / "small", trained_model],
        env=os.environ | {"RAY_ADDRESS": "", "RAY_CAPTION_CPUS": "2"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout.split() == ["False", "9"], done.stderr
    ray_caption.caption(tmp_path / "photos", tmp_path / "on-ray", model=trained_model, precision="float32")
    small, on_ray = rows_by_name(tmp_path / "small"), rows_by_name(tmp_path / "on-ray")
    assert len(small) == len(on_ray) == 251 and small["broken"]["error"]
    for name, row in small.items():
        near = {key: pytest.approx(row[key], abs=1e-4) for key in ("score", "confidence")}
        assert on_ray[name] | {"run_id": ""} == row | near | {"run_id": ""}


def test_weights_in_the_hubs_cache_are_read_and_checked_only_when_needed(tiny_backbone, tmp_path, monkeypatch):
    real = backbone_files.fetch_backbone(str(tiny_backbone))
    spec, blob = real.spec.model_copy(update={"name": "maker/tiny"}), tmp_path / real.spec.sha256
    (tmp_path / "model.safetensors").symlink_to(blob)
    monkeypatch.setattr(backbone_files, "_from_hub", lambda name, file: str(tmp_path / file))
    blob.write_bytes(b"damaged")
    backbone = backbone_files.fetch_pinned_backbone(spec)
    with pytest.raises(ray_caption.InputError, match="has changed"):
        pickle.dumps(backbone)

    blob.write_bytes(Path(tiny_backbone, "model.safetensors").read_bytes())
    sent = pickle.dumps(backbone)
    blob.unlink()
    assert pickle.loads(sent).weights == real.weights
