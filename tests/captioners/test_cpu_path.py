import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skimage.data
import torch

from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import bundled_models, load_model
from ray_caption.batch.devices import DeviceConfig, choose_precision
from ray_caption.captioners.encoding import openvino_backbone
from ray_caption.captioners.encoding.grid_encoder import grid_encoder, torch_encoder
from ray_caption.captioners.encoding.int8 import calibrate
from ray_caption.images.loading import load_pixels
from ray_caption.models.backbone import Backbone
from tests.support import local
from tests.support.scenes import draw_scene, write_photos

PIXELS = np.stack([draw_scene(number, 32)[0] for number in range(48)])
SAMPLES = Path(skimage.data.__path__[0])


@pytest.fixture
def source(tiny_backbone):
    return fetch_backbone(str(tiny_backbone))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CAPTION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def plain(source, pixels=PIXELS):
    return torch_encoder(source, torch.device("cpu"), torch.float32)(pixels).grids()


def cosines(first, second):
    return torch.cosine_similarity(first.flatten(1).float(), second.flatten(1).float())


def fail(*arguments):
    raise RuntimeError("no such\noperator")


@pytest.mark.parametrize("images", [1, 48])
def test_float32_equals_pytorch(source, images, caplog):
    fast = grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS[:images]).grids()
    torch.testing.assert_close(fast, plain(source)[:images], atol=2e-3, rtol=2e-3)
    assert not caplog.records


@pytest.mark.parametrize("largest_weight", [95, 127])
def test_int8_stays_near_on_images_it_was_not_calibrated_on(source, largest_weight, monkeypatch):
    largest_weight = min(largest_weight, openvino_backbone._largest_weight())
    monkeypatch.setattr(openvino_backbone, "_largest_weight", lambda: largest_weight)
    calibration = calibrate(Backbone(source), torch.tensor(PIXELS[:36]))
    rounded, exact = (
        grid_encoder(source, DeviceConfig("cpu", "int8"), calibration)(PIXELS[36:]).grids(),
        plain(source)[36:],
    )
    assert cosines(rounded, exact).min() > 0.99
    assert (rounded - exact).abs().max() > 0.02, "this is float32"


def test_the_compiled_form_is_reused_and_a_damaged_one_rebuilt(source, cache, monkeypatch, caplog):
    first = grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids()
    (cached,) = cache.iterdir()
    whole = cached.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:5000], whole[:middle] + bytes(2**16) + whole[middle + 2**16 :]):
        cached.write_bytes(damaged)
        assert grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids().equal(first)
        assert cached.read_bytes() != damaged
    monkeypatch.setattr(openvino_backbone, "_convert", fail)
    assert grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids().equal(first)
    assert not caplog.records


def test_only_the_first_start_says_that_it_compiles(source, cache, caplog):
    caplog.set_level("INFO", "ray_caption")
    for _ in range(2):
        grid_encoder(source, DeviceConfig("cpu", "float32"))
    assert caplog.text.count("Compiling the backbone") == 1


def test_actors_that_start_together_convert_once(source, cache, monkeypatch, caplog):
    convert, calls = openvino_backbone._convert, []
    monkeypatch.setattr(openvino_backbone, "_convert", lambda *given: calls.append(given) or convert(*given))
    with ThreadPoolExecutor(3) as pool:
        grids = list(pool.map(lambda _: grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids(), range(3)))
    assert len(calls) == 1 and grids[0].equal(grids[2]) and not caplog.records


def test_a_cache_that_cannot_be_written_costs_nothing_else(source, cache, caplog):
    cache.write_text("a file")
    assert cosines(grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids(), plain(source)).min() > 0.9999
    assert not caplog.records


def test_a_failed_fast_path_falls_back_with_a_warning(source, cache, monkeypatch, caplog):
    monkeypatch.setattr(openvino_backbone, "_convert", fail)
    assert grid_encoder(source, DeviceConfig("cpu", "float32"))(PIXELS).grids().equal(plain(source))
    assert caplog.messages == ["OpenVINO failed, so the backbone runs in plain PyTorch, in float32: no such operator"]


def test_openvino_cannot_report_home():
    code = (
        "from ray_caption.captioners.encoding.openvino_backbone import import_openvino; import_openvino();"
        "from openvino.tools.ovc.telemetry_utils import tm; print(tm.__name__)"
    )
    # With CI set, the real reporter stays silent too, should this test fail.
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env={"CI": "true"})
    assert printed.stdout.strip() == "openvino.tools.ovc.telemetry_stub", printed.stderr


def test_the_choice_of_precision(caption, tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    chosen = [choose_precision("auto", *case) for case in [("cpu", True), ("cpu", False), ("cuda", True)]]
    assert chosen == ["int8", "float32", "float16"]
    with pytest.raises(InputError, match="int8 is for CPUs"):
        choose_precision("int8", "cuda", True)
    write_photos(tmp_path / "photos", range(2))
    with pytest.raises(InputError, match="no calibration.safetensors"):
        caption(tmp_path / "photos", tmp_path / "out", precision="int8")
    with pytest.raises(InputError, match="float16 is for GPUs"):
        caption(tmp_path / "photos", tmp_path / "out", precision="float16")


def test_a_refused_precision_deletes_nothing(caption, tmp_path):
    write_photos(tmp_path / "photos", range(2))
    caption(tmp_path / "photos", tmp_path / "out")
    with pytest.raises(InputError, match="float16 is for GPUs"):
        caption(tmp_path / "photos", tmp_path / "out", precision="float16", overwrite=True)
    assert len(pd.read_parquet(tmp_path / "out")) == 2


@pytest.mark.parametrize("name", bundled_models())
def test_the_bundled_models_in_int8(name, backbone_of, tmp_path, caplog):
    real_backbone = backbone_of(name)
    photos = [str(SAMPLES / name) for name in ("chelsea.png", "motorcycle_left.png", "astronaut.png")]
    pixels, _ = load_pixels(photos, real_backbone.spec.preprocessing)
    rounded = grid_encoder(real_backbone, DeviceConfig("cpu", "int8"), load_model(name).calibration)(pixels).grids()
    assert 0.95 < cosines(rounded, plain(real_backbone, pixels)).mean() < 0.9999
    local.caption(photos, tmp_path / "out", model=name)
    rows = pd.read_parquet(tmp_path / "out").set_index("uri")
    assert "motorcycle" in rows.caption[photos[1]] and "motorcycle" in rows.topics[photos[1]]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert load_model(str(next((tmp_path / "out/_model").iterdir()))).calibration


def test_a_model_without_names_doubts_what_it_never_learned(backbone_of, tmp_path):
    model = "resnet50"
    backbone_of(model)
    known = [str(SAMPLES / name) for name in ("chelsea.png", "motorcycle_left.png")]
    unknown = [str(SAMPLES / name) for name in ("rocket.jpg", "page.png", "logo.png")]
    assert local.caption([*known, *unknown], tmp_path / "out", model=model).doubtful == len(unknown)
    confidence = pd.read_parquet(tmp_path / "out").set_index("uri").confidence
    assert confidence[known].min() > confidence[unknown].max()
