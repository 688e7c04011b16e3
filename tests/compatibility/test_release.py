"""The two promises: programs written against the release keep working, and what it stored opens and resumes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import ray_caption
from tests.compatibility.conftest import JOB
from tests.support import local


def versions(folder, pattern):
    found = {path: path.stat().st_mtime_ns for path in Path(folder).glob(pattern)}
    assert found
    return found


def rows(output):
    return pd.read_parquet(output).set_index("uri").sort_index()


def test_a_work_folder_keeps_its_ids_and_repeats_nothing(released):
    before, stored = ray_caption.status("work"), versions("work", "*/*/part-*.parquet")
    ray_caption.prepare("data", "work", min_count=1)
    assert local.extract("work", backbone="backbone").planned == 0
    assert [local.topics("work").id] == list(before["topics"])
    assert ray_caption.status("work")["features"].keys() == before["features"].keys()
    assert versions("work", "*/*/part-*.parquet") == stored


def test_a_model_keeps_its_id_and_its_scores(released, tmp_path):
    model = shutil.copytree("work/runs/whole/model", tmp_path / "model")
    local.caption("data/photos", tmp_path / "out", model=model, no_repeats=False, no_echoes=False)
    then = rows("free")
    now = rows(tmp_path / "out")
    assert now.model_id.equals(then.model_id)
    assert list(map(list, now.topics)) == list(map(list, then.topics))
    assert now.caption.equals(then.caption)
    assert now.score.tolist() == pytest.approx(then.score.tolist(), abs=1e-3)


def test_an_output_goes_on_where_it_stopped(released, tmp_path):
    output = shutil.copytree("captions", tmp_path / "captions")
    before, parts = rows(output), versions(output, "part-*")
    assert local.caption("data/photos", output, model="work/runs/whole/model").succeeded == 9
    assert local.caption("data/photos", output).planned == 0
    after = rows(output)
    assert len(after) == after.caption.count() == 29 and after.model_id.nunique() == 1
    assert after.caption[before.index].equals(before.caption)
    assert parts.items() <= versions(output, "part-*").items()
    for format in ("jsonl", "csv", "parquet", "coco", "html"):
        assert ray_caption.export(output, format, tmp_path / f"export.{format}") == 29


def test_a_lists_own_columns_stay_in_an_output(released, tmp_path):
    output = shutil.copytree("listed", tmp_path / "listed")
    assert local.caption("list.csv", output).succeeded == 2
    assert list(rows(output).confidence) == ["0.0", "0.1", "0.2", "0.3"]


def test_a_half_trained_run_ends_with_the_weights_of_the_releases_whole_one(released):
    steps = []
    executor = local.Watched(on_step=lambda step, _: steps.append(step))
    local.train("work", executor=executor, name="half", model=JOB["model"], **JOB["train"])
    assert steps == [6, 7, 8, 9]
    resumed, whole = (load_file(f"work/runs/{name}/checkpoint.safetensors") for name in ("half", "whole"))
    # A scorer's bias shifts all its scores alike, so no output depends on it. Adam moves it by rounding errors alone.
    for name in ["run", *(name for name in whole if name.endswith("weigh.bias"))]:
        del resumed[name], whole[name]
    torch.testing.assert_close(resumed, whole)


def test_a_finished_run_of_two_phases_is_not_trained_again(released):
    weights = versions("work/runs", "phases*/**/weights.safetensors")
    executor = local.Watched(on_step=pytest.fail)
    local.train("work", executor=executor, name="phases", model=JOB["model"], self_critical_epochs=1, **JOB["train"])
    assert versions("work/runs", "phases*/**/weights.safetensors") == weights


def test_a_half_done_search_resumes(released, ray_cluster):
    first, second = (Path(f"work/runs/tune/trials/{number:04}/run.json") for number in (1, 2))
    whole_trial, first_epoch = first.stat().st_mtime_ns, json.loads(second.read_text())["epochs"]
    found = ray_caption.tune("work", model=JOB["model"], train=JOB["train"], **JOB["tune"])
    assert sorted((row["trial"], row["epochs"]) for row in found.trials) == [(1, 3), (2, 3)]
    assert first.stat().st_mtime_ns == whole_trial
    assert json.loads(second.read_text())["epochs"][:1] == first_epoch
    assert json.loads(second.read_text())["model"]["gate_penalty"] == 0
