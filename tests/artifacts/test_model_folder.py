import json
import shutil

import pytest
import safetensors.torch

from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_backbone, fetch_pinned_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.models.backbone import Backbone
from ray_caption.models.captioning_model import CaptioningModel
from tests.support.tiny import write_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_the_id_follows_the_weights_and_not_the_folder(tiny_model, tiny_backbone, folder, tmp_path):
    stored = load_model(str(tiny_model))
    assert load_model(str(folder)).id == stored.id
    assert CaptioningModel.from_stored(stored).to_stored({"val_CIDEr": 1}).id == stored.id
    assert load_model(str(write_model(tmp_path / "other", tiny_backbone, seed=1))).id != stored.id


def test_a_newer_format_is_refused(folder):
    description = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        load_model(str(folder))


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_half_a_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:900])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load_model(str(folder))


def test_an_unknown_model_gets_the_bundled_names():
    with pytest.raises(InputError, match=r"bundled model \(resnet50, siglip, siglip-fast\)"):
        load_model("resnet5")


def test_backbone_weights_load_strictly_and_are_pinned(tiny_backbone, tmp_path):
    folder = shutil.copytree(tiny_backbone, tmp_path / "backbone")
    spec = fetch_backbone(str(folder)).spec
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights["stem.weight"] = weights.pop("conv1.weight")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="do not fit"):
        Backbone(fetch_backbone(str(folder)))
    with pytest.raises(InputError, match="has changed since"):
        fetch_pinned_backbone(spec)
