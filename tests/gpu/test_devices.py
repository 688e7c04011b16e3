"""The same checks on a GPU, where there is one, and on the CPU. They need neither Ray nor the hub."""

import numpy as np
import pytest
import torch

from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.batch.devices import DeviceConfig
from ray_caption.captioners.encoding.grid_encoder import grid_encoder, torch_encoder
from ray_caption.captioners.predictors import CaptionPredictor
from ray_caption.config.settings import DecodingSettings, ModelSettings, TrainSettings
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.compat import cpu_has_bfloat16
from ray_caption.models.decoders.interface import Topics
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.training.loop.batches import make_batch
from ray_caption.training.loop.networks import Networks
from ray_caption.training.loop.step import TrainStep
from ray_caption.training.loop.validation import validate
from ray_caption.training.runs.task_builder import make_task
from tests.support.scenes import draw_scene
from tests.support.tiny import SIZES

PIXELS = np.stack([draw_scene(number, 32)[0] for number in range(40)])


def on_cpu(*values):
    """Without bfloat16 the product falls back to float32, and the comparison could not fail."""
    lacking = pytest.mark.skipif(not cpu_has_bfloat16(), reason="this processor has no bfloat16")
    return pytest.param("cpu", *values, marks=lacking)


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.mark.parametrize(
    ("device", "precision", "compiled"),
    [on_cpu("bfloat16", False), on_gpu("float16", False), on_gpu("bfloat16", False), on_gpu("float16", True)],
)
def test_half_precision_grids_are_near_float32(tiny_backbone, device, precision, compiled, caplog):
    source = fetch_backbone(str(tiny_backbone))
    grids = grid_encoder(source, DeviceConfig(device, precision, compile=compiled))(PIXELS).grids()
    exact = torch_encoder(source, torch.device("cpu"), torch.float32)(PIXELS).grids()
    assert grids.device.type == device
    assert torch.cosine_similarity(grids.cpu().flatten(1).float(), exact.flatten(1).float()).min() > 0.995
    assert not grids.cpu().equal(exact) and "failed" not in caplog.text


@pytest.mark.parametrize(("device", "precision"), [on_cpu("bfloat16"), on_gpu("float32"), on_gpu("float16")])
def test_most_captions_equal_those_of_a_cpu_in_float32(tiny_backbone, trained_model, device, precision):
    parts = [fetch_backbone(str(tiny_backbone))], [load_model(str(trained_model))], DecodingSettings()
    ours, exact = (
        CaptionPredictor(DeviceConfig(*how), *parts)(PIXELS)["caption"]
        for how in [(device, precision), ("cpu", "float32")]
    )
    assert len(set(exact)) > 3
    assert np.mean([first == second for first, second in zip(ours, exact, strict=True)]) >= 0.9


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.bfloat16), on_gpu(torch.bfloat16), on_gpu(torch.float16)])
def test_mixed_precision_learns_as_float32_does(device, dtype):
    def losses(dtype):
        torch.manual_seed(0)
        decoder = SimNet(ModelSettings(**SIZES).architecture(), 8, 12).to(device)
        captions = [[[1, *torch.randint(4, 12, (2 + n % 5,)).tolist(), 2]] * 3 for n in range(21)]
        batch = make_batch(torch.randn(21, 4, 8).to(device), Topics(torch.randint(4, 12, (21, 2))), captions)
        learn = TrainStep(decoder, torch.optim.Adam(decoder.parameters(), 0.01), TrainSettings(), dtype)
        return [float(torch.div(*learn(batch))) for _ in range(30)]

    mixed, exact = losses(dtype), losses(torch.float32)
    assert mixed != exact and mixed[0] == pytest.approx(exact[0], rel=0.01)
    assert mixed[-1] == pytest.approx(exact[-1], rel=0.15) and mixed[-1] < 0.7 * mixed[0]


@pytest.mark.parametrize("device", ["cpu", on_gpu()])
def test_batches_in_flight_together_keep_their_own_captions(tiny_backbone, trained_model, device):
    parts = [fetch_backbone(str(tiny_backbone))], [load_model(str(trained_model))], DecodingSettings()
    predictor = CaptionPredictor(DeviceConfig(device, "float32", batch_size=8), *parts)
    one_by_one = [text for start in range(0, 40, 8) for text in predictor(PIXELS[start : start + 8])["caption"]]
    assert list(predictor(PIXELS)["caption"]) == one_by_one and len(set(one_by_one)) > 3


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.bfloat16), on_gpu(torch.bfloat16), on_gpu(torch.float16)])
def test_validation_in_mixed_precision_scores_as_float32_does(trained_work, trained_model, device, dtype):
    task, _ = make_task(WorkDir.open(trained_work), ModelSettings(**SIZES), TrainSettings())
    model = CaptioningModel.from_stored(load_model(str(trained_model))).to(device)
    grids = torch.tensor(task.store.select(task.validation).read(), device=device).float()
    types = set()
    model.decoder.output.register_forward_hook(lambda layer, inputs, logits: types.add(logits.dtype))
    mixed, exact = (
        validate(Networks(model, model.decoder, None), task, [(task.validation, grids)], each)[0]
        for each in (dtype, torch.float32)
    )
    assert types == {dtype, torch.float32} and mixed == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("device", [on_gpu()])
def test_a_replayed_search_equals_a_plain_one_at_any_batch_size(tiny_backbone, trained_model, device):
    parts = [fetch_backbone(str(tiny_backbone))], [load_model(str(trained_model))], DecodingSettings(alternatives=1)
    replayed, plain = (CaptionPredictor(DeviceConfig(device, "float32"), *parts) for _ in range(2))
    assert replayed._replayed
    plain._replayed = None
    for pixels in (PIXELS, PIXELS[:1], PIXELS[7:], PIXELS[3:6], PIXELS[5:9]):
        ours, theirs = replayed(pixels), plain(pixels)
        assert (ours["caption"], ours["alternatives"]) == (theirs["caption"], theirs["alternatives"])
        assert ours["confidence"].to_pylist() == pytest.approx(theirs["confidence"].to_pylist(), abs=1e-3)
