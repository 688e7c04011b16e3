"""A real ResNet and a real simNet, small enough to run in a moment."""

import json

import numpy as np
import safetensors.torch
import timm
import torch

from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import ModelDescription
from ray_caption.config.settings import ModelSettings
from ray_caption.models.captioning_model import CaptioningModel
from tests.support.scenes import PLACES, THINGS, draw_scene

SIZES = {
    "grid_size": 24,
    "embedding_size": 16,
    "hidden_size": 32,
    "visual_attention_size": 8,
    "topic_attention_size": 6,
    "topics": 2,
    "dropout": 0.0,
    "input_attention": True,
    "shared_scorer": True,
    "gate_temperature": 1.0,
}
CHANNELS = 32


def write_backbone(folder, size=32, output_stride=8):
    """Random weights, with batch norm fitted to the generated scenes."""
    arguments = {"layers": [1, 1, 1, 1], "channels": [16, 16, 16, CHANNELS], "output_stride": output_stride}
    torch.manual_seed(0)
    network = timm.create_model("resnet18", **arguments).train()
    pixels = np.stack([draw_scene(number, size)[0] for number in range(24)])
    with torch.no_grad():
        for _ in range(30):
            network(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, size, size], "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "resnet18", "model_args": arguments, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_model(folder, backbone, seed=0, **settings):
    """An untrained model. Its captions are nonsense, but they depend on the image."""
    description = ModelDescription(
        settings=ModelSettings(**SIZES, **settings).architecture(),
        backbone=fetch_backbone(str(backbone)).spec,
        channels=CHANNELS,
        training={},
        scores={},
        topic_words=[*THINGS, *PLACES],
        vocabulary=["a", "on", "the", *THINGS, *PLACES],
    )
    torch.manual_seed(seed)
    model = CaptioningModel(description)
    with torch.no_grad():
        for parameter in model.decoder.parameters():
            parameter.mul_(3)
    model.to_stored({}).save(str(folder))
    return folder
