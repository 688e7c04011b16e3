import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import grid_encoder
from ray_caption.captioners.encoding.int8 import SAFE_WEIGHT, calibrate, linear_layers_as_convolutions, quantise
from ray_caption.captioners.encoding.openvino_backbone import compile_backbone
from ray_caption.models.backbone import Backbone
from tests.support import local
from tests.support.scenes import draw_scene, write_dataset


def pixels(size, count=2):
    return torch.tensor(np.stack([draw_scene(number, size)[0] for number in range(count)]))


def write_timm(folder, architecture, size, fixed, **arguments):
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(architecture, **arguments).state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, size, size], "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": inputs}
    inputs["fixed_input_size"] = fixed
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


VIT = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 64, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}


@pytest.mark.parametrize(
    ("architecture", "arguments", "size", "grid", "shape"),
    [
        ("convnext_atto", {"depths": [1, 1, 1, 1]}, 96, None, (9, 320)),
        ("resnet10t", {}, 160, 2, (4, 512)),
        ("swin_tiny_patch4_window7_224", SWIN, None, None, (64, 16)),
        ("vit_tiny_patch16_224", VIT, None, None, (16, 64)),
        ("vit_tiny_patch16_224", VIT, 96, 3, (9, 64)),
        ("vit_tiny_patch16_224", VIT | {"reg_tokens": 4, "no_embed_class": True}, 32, None, (4, 64)),
        ("vit_tiny_patch16_224", VIT | {"class_token": False, "global_pool": "avg"}, 48, None, (9, 32)),
    ],
)
def test_each_kind_of_timm_model_gives_a_grid(tmp_path, architecture, arguments, size, grid, shape):
    source = fetch_backbone(write_timm(tmp_path, architecture, 64, "img_size" in arguments, **arguments), size, grid)
    assert Backbone(source)(pixels(size or 64)).grids().shape == (2, *shape)


def test_pooling_averages_neighbours(tiny_backbone):
    whole, pooled = (Backbone(fetch_backbone(str(tiny_backbone), grid=grid))(pixels(32)).cells for grid in (None, 2))
    torch.testing.assert_close(pooled[:, 1], whole[:, [2, 3, 6, 7]].mean(dim=1))


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("kind", ["Dinov2", "ViT"])
def test_a_transformers_folder_gives_what_that_library_does(tmp_path, kind, size):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    extra = {"intermediate_size": 48} if kind == "ViT" else {"layerscale_value": 0.5}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes, **extra, initializer_range=0.2)
    (theirs := getattr(transformers, f"{kind}Model")(config).eval()).save_pretrained(tmp_path)
    inputs = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(inputs))

    options = {"interpolate_pos_encoding": True} if kind == "ViT" else {}
    tokens = theirs(pixels(size).permute(0, 3, 1, 2) / 127.5 - 1, **options).last_hidden_state
    ours = Backbone(fetch_backbone(str(tmp_path), size))(pixels(size))
    torch.testing.assert_close(ours.cells, tokens[:, 1:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(ours.pooled, tokens[:, 0], atol=1e-3, rtol=1e-3)


def test_siglip_gives_the_tokens_and_the_summary_that_its_library_does(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"patch_size": 8, "image_size": 32})
    (theirs := transformers.SiglipModel(config).eval()).save_pretrained(tmp_path)
    inputs = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(inputs))

    expected = theirs.vision_model(pixels(32).permute(0, 3, 1, 2) / 127.5 - 1)
    ours = Backbone(source := fetch_backbone(str(tmp_path)))(pixels(32))
    assert len(source.weights) < (tmp_path / "model.safetensors").stat().st_size / 2
    torch.testing.assert_close(ours.cells, expected.last_hidden_state, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.pooled, expected.pooler_output, atol=1e-4, rtol=1e-4)


def test_a_transformer_runs_in_int8(tmp_path, caplog):
    source = fetch_backbone(write_timm(tmp_path, "vit_tiny_patch16_224", 64, True, **VIT), grid=2)
    backbone, photos = Backbone(source), pixels(64, 40)
    rounded = grid_encoder(source, DeviceConfig("cpu", "int8"), calibrate(backbone, photos[:36]))(photos[36:].numpy())
    assert (
        0.99
        < torch.cosine_similarity(rounded.grids().flatten(1).float(), backbone(photos[36:]).grids().flatten(1)).min()
        < 1 - 1e-6
    )
    assert not caplog.records


def test_size_and_grid_make_feature_sets_of_their_own(tmp_path, tiny_backbone, tiny_model):
    ray_caption.prepare(write_dataset(tmp_path / "data", 3, 0), work := tmp_path / "work")
    local.extract(work, backbone=tiny_backbone)
    local.extract(work, size=48)
    local.extract(work, grid=3)
    assert local.extract(work).planned == 0
    described = {each["backbone"].partition(" (")[2] for each in ray_caption.status(work)["features"].values()}
    assert described == {"32 px)", "48 px)", "48 px, pooled to 3 x 3)"}
    with pytest.raises(InputError, match="6 x 6, which cannot be pooled to 7"):
        local.extract(work, grid=7)
    with pytest.raises(InputError, match="Leave out `backbone`, `size` and `grid`"):
        local.extract(work, model=tiny_model, grid=2)


def test_a_transformers_int8_layers_compute_the_same_as_convolutions(tmp_path):
    arguments = VIT | {"class_token": False, "global_pool": "map", "act_layer": "gelu_tanh"}
    source = fetch_backbone(write_timm(tmp_path, "vit_tiny_patch16_224", 64, True, **arguments))
    calibration, images = calibrate(Backbone(source), pixels(64, 24)), pixels(64)
    quantised = quantise(Backbone(source), calibration, SAFE_WEIGHT)
    expected = quantised(images).grids()
    linear_layers_as_convolutions(quantised)
    still_linear = {name for name, layer in quantised.named_modules() if isinstance(layer, torch.nn.Linear)}
    assert still_linear.isdisjoint(safetensors.torch.load(calibration))
    torch.testing.assert_close(quantised(images).grids(), expected, atol=0.02, rtol=0)
    compiled = compile_backbone(source, "int8", 1, calibration)(images.numpy()).grids()
    assert torch.cosine_similarity(compiled.float().flatten(1), expected.flatten(1)).min() > 0.999


@pytest.mark.parametrize("classes", [0, 7])
def test_a_checkpoint_whose_head_differs_from_its_architectures_loads(tmp_path, classes):
    arguments = {"img_size": 32, "embed_dim": 24, "depth": 1}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=classes, **arguments)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": classes, "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": inputs}))
    source = fetch_backbone(str(tmp_path))
    assert source.spec.arguments == arguments  # They are part of a feature set's id.
    assert Backbone(source).network.pos_embed.equal(network.pos_embed)
