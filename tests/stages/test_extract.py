import numpy as np
import pandas as pd
import pytest
import torch

from ray_caption import InputError, prepare, status
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import grid_encoder
from ray_caption.config.settings import DecodingSettings
from ray_caption.images.loading import load_pixels
from ray_caption.models.captioning_model import CaptioningModel
from tests.support.local import extract, topics, train
from tests.support.scenes import write_dataset
from tests.support.tiny import CHANNELS, write_backbone


@pytest.fixture
def work(tmp_path):
    prepare(write_dataset(tmp_path / "data", 10, 2), tmp_path / "work", min_count=1)
    return tmp_path / "work"


def read(work, kind):
    (folder,) = (path for path in (work / kind).iterdir() if path.is_dir())
    return pd.read_parquet(folder).set_index("uri").sort_index()


def test_stored_grids_and_topics_are_those_that_caption_sees(work, caption, tiny_model, tmp_path):
    extract(work, model=tiny_model)
    caption(tmp_path / "data/photos", tmp_path / "out")
    features, captioned = read(work, "features"), pd.read_parquet(tmp_path / "out").set_index("uri").sort_index()
    grids = np.stack([np.frombuffer(row.grid, np.float16).reshape(row.shape) for row in features.itertuples()])
    assert grids.shape == (12, 16, CHANNELS)
    decoded = CaptioningModel.from_stored(load_model(str(tiny_model))).caption(
        torch.tensor(grids).float(), DecodingSettings()
    )
    assert decoded.found.mean_log_probability()[:, 0].tolist() == pytest.approx(captioned.score.tolist(), abs=1e-5)
    assert [list(best[:2]) for best in read(work, "topics").topics] == list(map(list, captioned.topics))


def test_new_images_only_add_rows(work, tiny_backbone, tiny_model, tmp_path):
    extract(work, backbone=tiny_backbone)
    first = read(work, "features")
    dataset = write_dataset(tmp_path / "more", 3, 0)
    prepare([tmp_path / "data", dataset], work, min_count=1)
    with pytest.raises(InputError, match="lacks features for 3 images"):
        topics(work)
    assert extract(work).planned == 3
    extract(work, model=tiny_model)
    assert len(read(work, "features")) == len(read(work, "topics")) == 15
    assert read(work, "features").run_id[first.index].equals(first.run_id)


def test_feature_sets_live_side_by_side(work, tiny_backbone, tiny_model, tmp_path):
    extract(work, model=tiny_model)
    other = write_backbone(tmp_path / "other", size=16)
    extract(work, backbone=other)
    assert [features["succeeded"] for features in status(work)["features"].values()] == [12, 12]
    with pytest.raises(InputError, match="from other features"):
        train(work)
    with pytest.raises(InputError, match="Leave out `backbone`"):
        extract(work, backbone=other, model=tiny_model)


def test_stages_out_of_order_say_what_to_run(work, tiny_backbone, tmp_path):
    with pytest.raises(InputError, match="ray-caption prepare"):
        extract(tmp_path)
    with pytest.raises(InputError, match="ray-caption extract"):
        train(work)
    extract(work, backbone=tiny_backbone)
    with pytest.raises(InputError, match="ray-caption topics"):
        train(work)


def test_int8_grids_are_those_that_caption_sees_and_keep_their_calibration(work, tiny_backbone, tmp_path):
    prepare(write_dataset(tmp_path / "data", 24, 2), work, min_count=1)
    extract(work, backbone=tiny_backbone, precision="int8")
    (path,) = work.glob("features/*/_calibration.safetensors")
    calibration, rounded = path.read_bytes(), read(work, "features")
    source = fetch_backbone(str(tiny_backbone))
    pixels, _ = load_pixels(list(rounded.index), source.spec.preprocessing)
    grids = {kind: grid_encoder(source, DeviceConfig("cpu", kind), calibration)(pixels) for kind in ("int8", "float32")}
    assert b"".join(rounded.grid) == grids["int8"].cells.numpy().tobytes() != grids["float32"].cells.numpy().tobytes()

    prepare(write_dataset(tmp_path / "more", 30, 0), work, min_count=1)
    assert extract(work, precision="int8").succeeded == 30
    assert path.read_bytes() == calibration
    assert extract(work).succeeded == 30, "float grids are a set of their own"


def test_int8_needs_photos_to_calibrate_on(work, tiny_backbone):
    with pytest.raises(InputError, match="cannot run in int8. Calibration takes 18 training photos"):
        extract(work, backbone=tiny_backbone, precision="int8")
