"""What was begun with a release's bundled models goes on under the very same command, replaced or not."""

import logging

import pandas as pd
import pytest
import torch

from ray_caption.artifacts.backbone_files import _from_hub
from ray_caption.artifacts.model_folder import STARTER_MODEL, describe_model, load_model
from ray_caption.captioners.encoding import grid_encoder
from tests.support import local
from tests.support.scenes import write_dataset


@pytest.fixture(scope="module")
def begun_folder(backbone_of, run_release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    write_dataset(folder / "data", 6, 2)
    # 4f5699d asks the hub for its newest revision, which the cache does not know offline.
    for name in (backbone_of(model).spec.name for model in ("siglip", "resnet50")):
        (folder / "backbones" / name).mkdir(parents=True)
        (folder / "backbones" / name / "model.safetensors").symlink_to(_from_hub(name, "model.safetensors"))
    run_release("bundled", folder, RAY_CAPTION_BACKBONES=str(folder / "backbones"))
    return folder


@pytest.fixture
def begun(begun_folder, monkeypatch):
    def in_plain_torch(source, *_):  # It starts sooner.
        return grid_encoder.torch_encoder(source, torch.device("cpu"), torch.float32)

    monkeypatch.chdir(begun_folder)
    monkeypatch.setattr(grid_encoder, "compile_backbone", in_plain_torch)


@pytest.mark.parametrize(
    ("output", "named"), [("named", {"model": "siglip"}), ("unnamed", {}), ("faster", {"model": "resnet50"})]
)
def test_an_output_goes_on_with_its_copy_and_mentions_the_upgrade(begun, caplog, output, named):
    caplog.set_level(logging.INFO, "ray_caption")
    (earlier,) = set(pd.read_parquet(output).model_id)
    now = named.get("model", STARTER_MODEL)
    assert local.caption("data/photos", output, limit=3, precision="float32", **named).planned < 3
    assert list(pd.read_parquet(output).model_id) == [earlier] * 3
    assert ("`upgrade=True`" in caplog.text) == (earlier != load_model(now).id)
    local.caption("data/photos", output, limit=3, precision="float32", upgrade=True, **named)
    rows = pd.read_parquet(output)
    assert list(rows.model_id) == [load_model(now).id] * 3


def test_a_run_that_started_from_it_resumes(begun):
    steps, before = [], describe_model("work/runs/default/model")
    local.extract("work", model="siglip")  # As a job file would. It stores the new model's topics.
    executor = local.Watched(on_step=lambda step, _: steps.append(step))
    after = describe_model(local.train("work", executor, start_from="siglip", epochs=2, batch_size=2).model)
    assert steps == [6] and (after.vocabulary, after.topic_words) == (before.vocabulary, before.topic_words)
    assert after.started_from == before.started_from
