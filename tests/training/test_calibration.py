import numpy as np
import pytest
import safetensors.torch
import torch

from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import grid_encoder
from ray_caption.captioners.encoding.int8 import SAFE_WEIGHT, calibrate, quantise
from ray_caption.models.backbone import Backbone
from ray_caption.training.finishing.calibration import _calibration
from tests.support.scenes import draw_scene, write_photos
from tests.support.tiny import write_backbone

UNSEEN = np.stack([draw_scene(number, 32)[0] for number in range(100, 108)])


def backbone_with_outliers(folder, blocks):
    """Each of these blocks gets huge weights on a dead channel. They change no grid, but swamp the rounding."""
    path = write_backbone(folder) / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    for block in blocks:
        weights[f"{block}.bn1.weight"][0] = weights[f"{block}.bn1.bias"][0] = 0
        weights[f"{block}.conv2.weight"][:, 0] = 1e6
        weights[f"{block}.bn2.weight"][:] = 1  # timm starts it at 0, which mutes the layer.
    safetensors.torch.save_file(weights, path)
    return fetch_backbone(str(folder))


@pytest.fixture
def photos(tmp_path):
    return list(map(str, write_photos(tmp_path / "photos", range(36))))


@pytest.mark.parametrize("blocks", [[], ["layer2.0"], ["layer4.0"]])
def test_only_a_layer_that_int8_would_spoil_stays_in_float32(tmp_path, photos, blocks, caplog):
    source = backbone_with_outliers(tmp_path / "backbone", blocks)
    backbone, calibration = Backbone(source), _calibration(source, photos)
    every_layer = safetensors.torch.load(calibrate(backbone, torch.tensor(UNSEEN)))
    in_float32 = set(every_layer) - set(safetensors.torch.load(calibration))
    assert in_float32 == {f"network.{block}.conv2" for block in blocks}
    rounded = grid_encoder(source, DeviceConfig("cpu", "int8"), calibration)(UNSEEN).grids()
    assert (
        torch.cosine_similarity(rounded.flatten(1).float(), backbone(torch.tensor(UNSEEN)).grids().flatten(1)).min()
        > 0.97
    )
    assert not caplog.records


def test_too_many_such_layers_are_refused(tmp_path, photos):
    source = backbone_with_outliers(tmp_path / "backbone", [f"layer{number}.0" for number in (1, 2, 3, 4)])
    with pytest.raises(ValueError, match="its grids move too far"):
        _calibration(source, photos)


def test_rounding_leaves_the_backbone_as_it_was(tiny_backbone):
    backbone, pixels = Backbone(fetch_backbone(str(tiny_backbone))), torch.tensor(UNSEEN)
    before = backbone(pixels).grids()
    assert not quantise(backbone, calibrate(backbone, pixels), SAFE_WEIGHT)(pixels).grids().equal(before)
    assert backbone(pixels).grids().equal(before)
