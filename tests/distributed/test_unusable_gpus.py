"""Cards that Ray counts and torch cannot use."""

import pytest
import torch

from ray_caption import InputError
from ray_caption.distributed.cluster import gpus, resources


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(resources, "connect", lambda: None)
    monkeypatch.setattr(resources.ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4, "GPU": 1}}])
    gpus.own_gpus_work.cache_clear()
    yield
    gpus.own_gpus_work.cache_clear()


def test_a_lone_machine_works_on_its_cpu_and_says_why_once(caplog):
    assert [(node.cpus, node.gpus) for node in resources.nodes() + resources.nodes()] == [(4, 0)] * 2
    assert caplog.text.count("cannot use its GPU") == 1


def test_a_cluster_keeps_its_gpus_and_its_worker_names_the_cause(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert resources.nodes()[0].gpus == 1
    with pytest.raises(InputError, match="cannot use its GPU"), gpus.explaining_gpu_faults("cuda"):
        raise AssertionError("Torch not compiled with CUDA enabled")


@pytest.mark.parametrize(("capability", "usable"), [((6, 1), False), ((7, 5), True), ((8, 9), True), ((12, 0), True)])
def test_a_card_must_be_as_new_as_the_oldest_that_torch_was_built_for(monkeypatch, capability, usable):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_100"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: capability)
    assert resources.nodes()[0].gpus == usable
