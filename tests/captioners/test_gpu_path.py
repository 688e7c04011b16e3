"""The GPU path, as far as it can be tested without one. `tests/gpu` has the rest."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ray_caption import RayCaptionError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.cuda import one_ahead
from ray_caption.captioners.predictors import CaptionPredictor
from ray_caption.config.settings import DecodingSettings
from ray_caption.models.backbone import Backbone
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.decoders.interface import Topics
from ray_caption.training.loop.batches import make_batch, summed_loss
from tests.support.scenes import draw_scene, write_photos


class OnlyMeta(TorchDispatchMode):
    """Meta tensors have no values, so a look at one raises. This also refuses any tensor on the host."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), operator
        return result


@pytest.fixture
def model(tiny_model):
    return CaptioningModel.from_stored(load_model(str(tiny_model)))


def test_captioning_stays_on_the_device_and_in_half_precision(model, tiny_backbone):
    backbone = Backbone(fetch_backbone(str(tiny_backbone))).to("meta", torch.float16)
    model.to("meta", torch.float16)
    pixels = torch.empty(3, 32, 32, 3, dtype=torch.uint8, device="meta")
    with OnlyMeta():
        grids = backbone(pixels).grids()
        found = model.caption(grids, DecodingSettings(max_words=5)).found
    assert (grids.dtype, found.log_probability.dtype) == (torch.float16, torch.float32)
    assert found.tokens.shape == (3, 1, 6)


def test_training_stays_on_the_device(model):
    decoder = model.decoder.to("meta").train()
    batch = make_batch(
        torch.empty(2, 4, 32, device="meta"), Topics(torch.full((2, 2), 4)), [[[1, 5, 6, 2], [1, 5, 2]], [[1, 7, 2]]]
    )
    with OnlyMeta():
        summed_loss(decoder, batch, 0.1).backward()
    assert all(parameter.grad.is_meta for parameter in decoder.parameters())


def test_the_batch_halves_until_it_fits(tiny_model, tiny_backbone, caplog):
    columns = CaptionPredictor(
        DeviceConfig("cpu", "float32"),
        [fetch_backbone(str(tiny_backbone))],
        [load_model(str(tiny_model))],
        DecodingSettings(),
    )
    pixels = np.stack([draw_scene(number, 32)[0] for number in range(22)])
    expected, compute, tried, room = columns(pixels)["caption"], columns.compute, [], 6

    def cramped(grids, pixels, uris):
        tried.append(len(pixels))
        if len(pixels) > room:
            raise torch.OutOfMemoryError
        return compute(grids, pixels, uris)

    columns.compute = cramped
    assert columns(pixels)["caption"] == expected
    assert columns(pixels[:7])["caption"] == expected[:7]
    assert tried == [22, 11, 5, 5, 5, 5, 2, 5, 2]
    assert "batch size is now 5" in caplog.text
    room = 0
    with pytest.raises(RayCaptionError, match="no room for even one image"):
        columns(pixels)


def test_the_next_batch_is_launched_before_a_result_is_used_and_its_own_card_waits(monkeypatch):
    order = []
    cards = {"cuda:1": SimpleNamespace(wait_event=lambda event: order.append(f"wait for {event}"))}
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", cards.__getitem__)
    stream = SimpleNamespace(record_event=lambda: order[-1], device="cuda:1")
    for result in one_ahead(lambda batch: order.append(batch) or batch.upper(), "abc", stream):
        order.append(result)
    assert order == ["a", "b", "wait for a", "A", "c", "wait for b", "B", "wait for c", "C"]


@pytest.mark.ray
@pytest.mark.slow
def test_actors_share_logical_gpus_and_their_warnings_arrive_once(tiny_model, tmp_path, request):
    write_photos(tmp_path / "photos", range(40))
    arguments = [
        tmp_path / "photos",
        "-o",
        tmp_path / "out",
        "--model",
        tiny_model,
        "--workers",
        "4",
        "--set",
        "batch_size=1",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.gpu_probe", "caption", *arguments],
        env=environment
        | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "PYTHONPATH": str(request.config.rootpath), "PROBES": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    told = [line for line in done.stderr.splitlines() if not line.endswith(", starting")]
    assert told[0] == "Captioning 40 images on GPU, float16, 4 workers"
    assert done.stderr.count("warning: This is only a probe") == 1
    assert sorted(path.read_text() for path in tmp_path.glob("*.probe")) == ["0", "0", "1", "1"]
    assert set(pd.read_parquet(tmp_path / "out").caption) == {"cuda float16"}
