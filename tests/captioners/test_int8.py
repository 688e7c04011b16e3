"""How near int8 stays to float32, for the inputs that a transformer's linear layers see."""

import random
from pathlib import Path

import pytest
import skimage.data
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import non_photos
from ray_caption.artifacts.model_folder import load_model
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import grid_encoder, torch_encoder
from ray_caption.captioners.encoding.int8 import FULL_WEIGHT, calibrate, quantise
from ray_caption.images.loading import load_pixels

CHANNELS = 64
INPUTS = {
    "after GELU": lambda noise: F.gelu(2 * noise - 1),
    "off centre": lambda noise: noise + torch.linspace(-30, 30, CHANNELS),
    "with a loud channel": lambda noise: noise * torch.tensor([30.0] + [1.0] * (CHANNELS - 1)),
    "with a dead channel": lambda noise: noise * torch.tensor([0.0] + [1.0] * (CHANNELS - 1)),
}


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(CHANNELS, 32)).requires_grad_(False)


def error(network, seen, unseen):
    """The rounding's error, over the spread of the exact outputs."""
    exact = network(unseen)
    rounded = quantise(network, calibrate(network, seen), FULL_WEIGHT)(unseen)
    return float((rounded - exact).norm() / (exact - exact.mean(dim=(0, 1))).norm())


@pytest.mark.parametrize("kind", INPUTS)
def test_a_linear_layer_loses_little(network, kind):
    seen, unseen = INPUTS[kind](torch.randn(2, 64, 50, CHANNELS))
    assert 0.001 < error(network, seen, unseen) < 0.015


def test_a_channel_that_was_quiet_in_the_calibration_is_not_clipped(network):
    seen, unseen = F.gelu(2 * torch.randn(2, 64, 50, CHANNELS))
    seen[..., :40] = seen[..., :40].clamp_max(0.01)
    assert error(network, seen, unseen) < 0.015


@pytest.mark.parametrize("name", ["siglip-fast", "siglip"])
def test_the_bundled_transformers_stay_near_on_photos_and_non_photos(name, backbone_of, tmp_path):
    source, calibration = backbone_of(name), load_model(name).calibration
    paths = [Path(skimage.data.__path__[0], each) for each in ("chelsea.png", "motorcycle_left.png", "astronaut.png")]
    for draw in (non_photos.chart, non_photos.document, non_photos.logo):
        paths.append(tmp_path / f"{draw.__name__}.png")
        draw(random.Random(0)).save(paths[-1])
    pixels, _ = load_pixels(list(map(str, paths)), source.spec.preprocessing)
    rounded = grid_encoder(source, DeviceConfig("cpu", "int8"), calibration)(pixels)
    exact = torch_encoder(source, torch.device("cpu"), torch.float32)(pixels)
    for ours, theirs, least in [(rounded.cells, exact.cells, 0.985), (rounded.pooled, exact.pooled, 0.995)]:
        assert torch.cosine_similarity(ours.flatten(1).float(), theirs.flatten(1).float()).mean() > least
