import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from ray_caption import InputError
from ray_caption.config.settings import ModelSettings, TrainSettings
from ray_caption.distributed.cluster import resources
from ray_caption.distributed.cluster.sizing import size_training
from ray_caption.distributed.train.driver_callbacks import driver_callbacks
from ray_caption.distributed.train.training import run_workers
from ray_caption.models.decoders.interface import Topics
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.training.loop import collectives
from ray_caption.training.loop.batches import make_batch
from ray_caption.training.loop.step import TrainStep
from tests.support.tiny import SIZES


def test_two_workers_share_a_precision_and_produce_the_gradient_of_one(ray_cluster, tmp_path):
    def gradient(images):
        torch.manual_seed(0)
        model = SimNet(ModelSettings(**SIZES).architecture(), 8, 12)
        grids, topics = torch.randn(5, 4, 8), torch.randint(4, 12, (5, 2))
        # The shares hold very different numbers of words, so a mean of means would not pass.
        captions = [[[1, *torch.randint(4, 12, (1 + 3 * n,)).tolist(), 2]] * (1 + n % 2) for n in range(5)]
        batch = make_batch(grids[images], Topics(topics[images]), [captions[image] for image in images])
        TrainStep(model, torch.optim.Adam(model.parameters()), TrainSettings(clip_norm=1e9), torch.float32)(batch)
        return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    def work(device):
        # As on a new card beside an old one. Only float16 scales its loss.
        assert collectives.common_float_type([torch.bfloat16, torch.float16][collectives.rank()]) == torch.float16
        save_file(gradient([[0, 1], [2, 3, 4]][collectives.rank()]), tmp_path / f"{collectives.rank()}.safetensors")

    run_workers(work, size_training(resources.nodes(), 16, 2), str(tmp_path / "_ray"))
    for rank in (0, 1):
        torch.testing.assert_close(load_file(tmp_path / f"{rank}.safetensors"), gradient([0, 1, 2, 3, 4]))


@pytest.mark.slow
def test_a_workers_own_error_reaches_the_user(ray_cluster, tmp_path):
    def work(device):
        raise InputError("The checkpoint is damaged.")

    with pytest.raises(InputError, match="^The checkpoint is damaged.$"):
        run_workers(work, size_training(resources.nodes(), 16, 1), str(tmp_path / "_ray"))


@pytest.mark.slow
def test_an_error_in_the_drivers_callback_stops_the_workers(ray_cluster, tmp_path):
    def lost_the_lease():
        raise InputError("Another job took over.")

    with pytest.raises(InputError, match="took over"), driver_callbacks(lost_the_lease) as (tell,):
        pool = size_training(resources.nodes(), 16, 1)
        run_workers(
            lambda device: (tell(), time.sleep(120), (tmp_path / "went on").touch()), pool, str(tmp_path / "_ray")
        )
    assert not (tmp_path / "went on").exists()
