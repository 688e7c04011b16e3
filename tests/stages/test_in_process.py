"""When a job does without Ray, and that it is as safe there."""

import os
import signal
import threading
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest
import torch

import ray_caption
from ray_caption.batch.devices import ActorNeeds, network_needs
from ray_caption.batch.predictor import MODEL_SECONDS, BlockPredictor, ImageWork
from ray_caption.config.settings import BatchSettings
from ray_caption.distributed import in_process
from ray_caption.distributed.cluster.sizing import Node
from ray_caption.distributed.executors import RayExecutor
from ray_caption.images.loading import DECODE_SECONDS, READ_SECONDS
from tests.support import local
from tests.support.local import rows_by_name
from tests.support.scenes import write_dataset, write_photos

OURS, PHOTOS = network_needs(["resnet50"]), 160


def work_of(needs=OURS, **settings):
    return ImageWork("Captioning", "out", SimpleNamespace(needs=needs), BatchSettings(**settings))


@pytest.fixture
def machine(monkeypatch):
    """Sets the size of a machine on which no Ray is named or running."""

    def resize(cores, gpus=0, gigabytes=64):
        monkeypatch.setattr(in_process, "has_ray", lambda: False)
        monkeypatch.setattr(in_process, "_cores", lambda: cores)
        monkeypatch.setattr(in_process, "this_machine", lambda: Node(cores, gpus, gigabytes * 2**30))

    return resize


@pytest.fixture
def job(machine, tiny_model, tmp_path):
    """Runs on two threads, in blocks of eight."""
    machine(2)
    write_photos(tmp_path / "photos", range(PHOTOS))
    return lambda **more: ray_caption.caption(
        tmp_path / "photos", tmp_path / "out", model=tiny_model, batch_size=8, precision="float32", **more
    )


def before_each_block(monkeypatch, act):
    call = BlockPredictor.__call__
    monkeypatch.setattr(BlockPredictor, "__call__", lambda self, block: (act(self), call(self, block))[1])


def test_where_a_job_begins(machine):
    assert not in_process.begins_here(work_of(), 1)  # The tests name a private Ray.
    machine(4)
    assert in_process.begins_here(work_of(), 10**6)
    assert not in_process.begins_here(work_of(workers=1), 1) and not in_process.begins_here(work_of(ActorNeeds()), 1)
    for cores, gpus in (5, 0), (4, 1):
        machine(cores, gpus)
        assert in_process.begins_here(work_of(), 2000) and not in_process.begins_here(work_of(), 2001)


@pytest.mark.parametrize(
    ("size", "images", "workers", "threads"),
    [((2,), 10, 1, 2), ((2,), 5000, 2, 1), ((64,), 2000, 4, 2), ((4, 0, 3), 5000, 2, 2), ((16, 4), 2000, 1, 1)],
)
def test_the_copies_of_the_model_fit_the_job_and_the_machine(machine, size, images, workers, threads):
    machine(*size)
    pool = in_process.pool_for(work_of(), images)
    assert (pool.workers, pool.threads) == (workers, threads)


def test_an_explicit_precision_is_checked_without_ray(machine):
    machine(2, gpus=1)
    assert RayExecutor().device() == "cuda"


@pytest.mark.parametrize(
    ("cores", "decode", "model", "seconds_each", "left", "expected"),
    [
        pytest.param(2, 0.004, 0.026, 0.015, 10**6, False, id="the cores are busy"),
        pytest.param(2, 0.012, 0.078, 0.045, 10**6, False, id="other programs slow every step"),
        pytest.param(4, 0.030, 0.026, 0.030, 5000, True, id="the decoder cannot keep up"),
        pytest.param(4, 0.030, 0.026, 0.030, 300, False, id="but the job is nearly done"),
        pytest.param(32, 0.004, 0.100, 0.026, 1500, True, id="most cores idle"),
    ],
)
def test_the_rest_goes_to_ray_only_if_that_saves_its_start(machine, cores, decode, model, seconds_each, left, expected):
    machine(cores)
    forecast = in_process.Forecast(work_of(), in_process.pool_for(work_of(), 2000), in_process.this_machine())
    block = pa.table({READ_SECONDS: [0.0] * 16, DECODE_SECONDS: [decode] * 16, MODEL_SECONDS: [model] * 16})
    plan = SimpleNamespace(count_pending=lambda: left)
    assert any(forecast.favours_ray(block, plan, 60 + 16 * seconds_each * number) for number in range(50)) == expected


def test_ray_does_only_what_is_left(ray_cluster, job, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(in_process.Forecast, "favours_ray", lambda self, block, plan, now: plan.count_pending() <= 100)
    caplog.set_level("INFO", "ray_caption")
    assert job().succeeded == len(rows_by_name(tmp_path / "out")) == PHOTOS
    here, on_ray = [message for message in caplog.messages if message.startswith("Captioning")]
    assert "160 images" in here and "without Ray" in here
    assert "96 images" in on_ray and "worker" in on_ray


def test_two_copies_work_at_once_and_each_on_one_block(job, monkeypatch):
    both, users = threading.Barrier(2, timeout=60), []

    def meet(predictor):
        users.append(predictor)
        if len(users) <= 2:
            both.wait()

    before_each_block(monkeypatch, meet)
    assert job().succeeded == PHOTOS and users[0] is not users[1]


def test_an_interrupted_job_keeps_its_rows_and_leaves_no_thread(job, monkeypatch, tmp_path):
    blocks, threads = iter(range(PHOTOS)), set()

    def interrupt(predictor):
        threads.add(threading.current_thread())
        if next(blocks) == 9:
            raise KeyboardInterrupt

    before_each_block(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        job()
    kept = len(rows_by_name(tmp_path / "out"))
    assert 0 < kept < PHOTOS and not any(thread.is_alive() for thread in threads)
    assert job().succeeded == PHOTOS - kept and len(rows_by_name(tmp_path / "out")) == PHOTOS


def test_a_killed_decoder_costs_no_row(job, monkeypatch):
    blocks, killed = iter(range(PHOTOS)), []

    def kill(predictor):
        if next(blocks) == 3:
            for child in psutil.Process(os.getpid()).children():
                if "decoding_process" in " ".join(child.cmdline()) and "59.5" in child.cmdline()[-1]:
                    child.send_signal(signal.SIGKILL)
                    killed.append(child)

    before_each_block(monkeypatch, kill)
    assert job(decode_seconds=59.5).succeeded == PHOTOS and killed


def test_topics_starts_no_ray_of_its_own(machine, tiny_backbone, tmp_path, caplog):
    machine(torch.get_num_threads() + 1)
    ray_caption.prepare(write_dataset(tmp_path / "data", 48, 12), tmp_path / "work")
    local.extract(tmp_path / "work", backbone=tiny_backbone)
    threads = torch.get_num_threads()
    with caplog.at_level("INFO", "ray_caption"):
        made = ray_caption.topics(tmp_path / "work")
    assert "7 topic words on CPU, without Ray" in caplog.text
    assert made.scores["val"]["recall"] > 0.9 and torch.get_num_threads() == threads
