"""Searches on real Ray."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import ray
import torch
import yaml
from PIL import Image

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.search import Search, Trial
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job
from ray_caption.config.settings import TuneSettings
from ray_caption.training.data.windows import read_in_process
from ray_caption.training.loop.trainer import TrainerCallbacks, train_model
from ray_caption.tuning.space import read_space
from ray_caption.tuning.trial import Trials
from tests.support.running import descendants, running, wait_for
from tests.support.tiny import SIZES

TRAIN = {"epochs": 4, "patience": 9, "batch_size": 4}
# The first rate learns, the second diverges, and the rest learn nothing.
RATES = {"train.learning_rate": {"grid": [0.03, 1e38, 1e-7, 2e-7]}}


def trials(work):
    search = Search.find(str(work / "runs/tune/search.json"))
    return search.trials if search else []


@pytest.mark.slow
def test_a_search_outlives_kills_and_failures(work, tmp_path, ray_cluster):
    settings = {"space": RATES, "at_once": 1, "grace_epochs": 2}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"model": SIZES, "train": TRAIN, "tune": settings}))
    with running(tmp_path / "log", "tune", work, "--config", tmp_path / "job.yaml"):
        wait_for(lambda: len(trials(work)) == 3)
    assert [trial.state for trial in trials(work)] == ["finished", "failed", "unfinished"]
    assert ray_caption.status(work)["searches"]["tune"]["state"] == "stopped"
    first = (work / "runs/tune/trials/0001/run.json").read_bytes()

    def kill_a_trial():
        wait_for(lambda: (work / "runs/tune/trials/0004/run.json").exists())
        for worker in descendants("ImplicitFunc"):
            worker.kill()

    with ThreadPoolExecutor() as background:
        killing = background.submit(kill_a_trial)
        found = ray_caption.tune(work, model=SIZES, train=TRAIN, **settings)
        killing.result()
    assert (work / "runs/tune/trials/0001/run.json").read_bytes() == first

    # Only with the first trial's scores in mind can ASHA stop the third.
    table = pd.read_csv(work / "runs/tune/trials.csv")
    assert list(table.state) == ["finished", "stopped", "stopped", "failed"]
    assert list(table.epochs) == [4, 2, 2, 0] and "lower train.learning_rate" in table.error[3]
    assert Image.open(work / "runs/tune/trials.png").width > 500
    assert not list(work.glob("runs/tune/**/checkpoint*")) and not (work / "runs/tune/_ray").exists()
    assert load_model(found.model).calibration and ray_caption.status(work)["searches"]["tune"]["state"] == "finished"

    # A trial is an ordinary run, so its job file makes the same model.
    again = ray_caption.run(found.job_file, {"train.workers": 1})["train"]
    assert load_model(again.model).weights == load_model(found.model).weights
    assert ray_caption.tune(work, model=SIZES, train=TRAIN, **settings) == found
    with pytest.raises(InputError, match="train.epochs 4, not 5"):
        ray_caption.tune(work, model=SIZES, train=TRAIN | {"epochs": 5}, **settings)
    with pytest.raises(InputError, match="holds a search"):
        ray_caption.train(work, name="tune")


@pytest.mark.slow
def test_a_stopped_trial_of_two_workers_frees_them(work, ray_cluster):
    space = {"train.learning_rate": {"grid": [0.03, 1e-7]}}
    found = ray_caption.tune(work, model=SIZES, train=TRAIN, space=space, workers=2, grace_epochs=3)
    assert [(row["state"], row["epochs"]) for row in found.trials] == [("finished", 4), ("stopped", 3)]
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


@pytest.mark.ray
@pytest.mark.slow
def test_ctrl_c_leaves_a_table_and_hours_end_a_search(work, tmp_path, ray_cluster):
    settings = {"space": {"model.dropout": {"uniform": [0, 0.5]}}, "grace_epochs": 2, "at_once": 1}
    endless = TRAIN | {"epochs": 10_000, "patience": 10_000}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"model": SIZES, "train": endless, "tune": settings}))
    with running(tmp_path / "log", "tune", work, "--config", tmp_path / "job.yaml") as program:
        wait_for(lambda: any(trial.curve for trial in trials(work)))
        program.send_signal(signal.SIGINT)
        assert program.wait(120) == 130
    assert list(pd.read_csv(work / "runs/tune/trials.csv").state) == ["unfinished"]
    hours = (Search.load(str(work / "runs/tune/search.json")).seconds + 5) / 3600
    found = ray_caption.tune(work, model=SIZES, train=endless, hours=hours, **settings)
    assert [row["state"] for row in found.trials] == ["unfinished"] and load_model(found.model)


def test_a_trial_reports_through_all_its_phases(work):
    def train(task):
        train_model(task, read_in_process, torch.device("cpu"), TrainerCallbacks(print, lambda *_: None, print))

    fixed = {f"model.{name}": value for name, value in SIZES.items()} | {"train.epochs": 2, "train.max_images": 16}
    search, heard = Trials(WorkDir(str(work)), TuneSettings(), fixed, ""), []
    search.run(Trial(number=1, values={"train.self_critical_epochs": 3}), train, heard.append)
    assert [(len(each.curve), each.state[:2]) for each in heard] == [(1, "un"), (2, "un"), (4, "un"), (5, "fi")]
    assert load_model(f"{search.folder}/{heard[-1].model}").description.scores["val_CIDEr"] == heard[-1].score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "nothing to search"),
        ({"space": {"model.topics": {"integer": [1, 3]}, "train.topic_set": {"choice": ["none"]}}}, "no topics none"),
        ({"space": {"train.epochs": {"choice": [2, 0]}}}, "can be 0 only"),
        ({"space": RATES, "workers": 17}, "Lower tune.workers"),
        ({"space": RATES, "workers": 2, "gpu_share": 0.5}, "whole GPUs"),
    ],
)
def test_a_search_is_checked_before_it_starts(work, settings, message):
    with pytest.raises(InputError, match=message):
        ray_caption.tune(work, **settings)
    assert not (work / "runs").exists()


def test_the_shipped_search_is_valid():
    space = read_space(load_job(Path(__file__).parents[2] / "jobs/tune-gate-attention.yaml", {}).tune.space)
    assert {"model.shared_scorer", "model.gate_temperature", "train.gate_warm_up", "model.topics"} <= space.keys()
