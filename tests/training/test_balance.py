import numpy as np
import pytest
import torch

from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.models.captioning_model import CaptioningModel
from ray_caption.models.decoders.layers import Dropout
from ray_caption.text.subjects import subject_weights
from ray_caption.training.loop.batches import summed_loss
from ray_caption.training.loop.objectives import TeacherForcing
from ray_caption.training.runs.task_builder import make_task
from tests.support.tiny import SIZES

SIZES_BY_NOUN = {"train": 64, "bus": 16, "pizza": 4, "sink": 4, "zebra": 4}
CAPTIONS = [[f"a {noun} is here"] for noun, size in SIZES_BY_NOUN.items() for _ in range(size)]


@pytest.mark.parametrize(("balance", "ratio"), [(0, 1), (0.5, 4), (1, 16)])
def test_a_subject_sixteen_times_rarer_weighs_more(balance, ratio):
    weights = subject_weights(CAPTIONS, balance)
    assert (weights[-1] / weights[0], weights.mean()) == pytest.approx((ratio, 1))


def test_each_images_loss_is_multiplied_by_its_weight(trained_work):
    settings = ModelSettings(**SIZES, gate_penalty=0)  # A penalty is not weighted.
    task, _ = make_task(WorkDir.open(trained_work), settings, TrainSettings(balance=1))
    model = CaptioningModel(task.description)

    def loss(*images):
        grids = torch.tensor(task.store.select(np.array(images)).read()).float()
        return summed_loss(model.decoder, TeacherForcing(task, model)(np.array(images), grids), 0).item()

    task.weights[:2] = 1
    first, second = loss(0), loss(1)
    task.weights[:2] = 3, 0.5
    assert loss(0, 1) == pytest.approx(3 * first + 0.5 * second, rel=1e-5)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    values = Dropout(0.3)(torch.ones(50_001, 3))
    dropped = values == 0
    assert dropped.float().mean(dim=0).tolist() == pytest.approx([0.3] * 3, abs=0.01)
    assert dropped.all(dim=1).float().mean() == pytest.approx(0.3**3, abs=0.005)
    assert values.mean() == pytest.approx(1, abs=0.01)
    assert Dropout(0.3).eval()(values).equal(values)
