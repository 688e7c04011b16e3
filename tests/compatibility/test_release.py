"""What each release stored opens whole, and goes on under the very same commands."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ray_caption
from ray_caption.artifacts.model_folder import ModelDescription, describe_model
from ray_caption.artifacts.recipe import Recipe
from ray_caption.artifacts.training_run import TrainingRun, own_model_folder
from tests.compatibility.conftest import HERE, JOB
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


def go_on(name, on_step):
    settings = JOB["train"] | JOB["runs"][name][1]
    return local.train("work", local.Watched(on_step), JOB["model"], name=name, **settings)


@pytest.mark.parametrize(
    ("name", "steps_left"),
    [
        ("half", [6, 7, 8, 9]),
        ("in-first-phase", [6, 7, 8, 9, 1, 2, 3, 1, 2, 3]),
        ("in-fine-tuning", [3, 1, 2, 3]),
        ("in-last-phase", [3]),
    ],
)
def test_a_half_trained_run_takes_only_the_steps_that_are_left(released, release, name, steps_left):
    steps = []
    trained = go_on(name, lambda step, _: steps.append(step))
    assert steps == steps_left
    runs = {str(path.parent): TrainingRun.load(str(path)) for path in Path("work/runs").glob(f"{name}*/run.json")}
    assert all(run.finished for run in runs.values())
    assert trained.validation_cider == max(run.best_cider for run in runs.values())
    penalty = {"4f5699d": 0, "1eeed85": 0.01}[release]
    assert {describe_model(own_model_folder(folder)).settings.gate_penalty for folder in runs} == {penalty}
    if name != "half":  # The first phase had held it back.
        assert describe_model(own_model_folder(f"work/runs/{name}")).settings.output_attention


def test_a_finished_run_keeps_the_model_that_an_output_was_made_with(released):
    first, last = (describe_model(f"work/runs/{name}/model") for name in ("phases.frozen", "phases"))
    assert first.cider > last.cider, "a new run would keep the first"
    weights = versions("work/runs", "phases*/**/weights.safetensors")
    trained = go_on("phases", pytest.fail)
    assert versions("work/runs", "phases*/**/weights.safetensors") == weights
    assert local.caption("data/photos", "of-phases", model=trained.model).planned == 0


@pytest.mark.parametrize(
    ("kind", "path", "fields"),
    [
        (ModelDescription, "work/runs/phases/model/model.json", ["settings"]),
        (TrainingRun, "work/runs/whole/run.json", ["model", "train"]),
        (Recipe, "free/_captions.json", ["decoding"]),
    ],
)
def test_no_stored_setting_is_left_to_todays_default(released, kind, path, fields):
    for settings in (getattr(kind.load(path), field) for field in fields):
        missing = type(settings).model_fields.keys() - settings.model_fields_set
        assert not missing, "call _setting_added in artifacts/migrations.py"


OPEN_ALL = """
import json, safetensors.numpy, ray_caption
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun
from tests.support import local

status, model = ray_caption.status("work"), load_model("work/runs/whole/model")
assert not hasattr(model.description.settings, "gate_size")
record = safetensors.numpy.load_file("work/runs/whole/checkpoint.safetensors")["run"].tobytes()
planned = local.caption("data/photos", "free", model="work/runs/whole/model").planned
found = [model.id, local.topics("work").id, planned, len(TrainingRun.from_bytes(record, "checkpoint").epochs)]
print(json.dumps([*found, list(status["runs"]), list(status["searches"])]))
"""


def test_everything_opens_after_settings_are_deleted_from_the_code(released, tmp_path):
    root = HERE.parents[1]
    package = shutil.copytree(
        root / "ray_caption", tmp_path / "ray_caption", ignore=shutil.ignore_patterns("weights.*")
    )
    # One setting each of a decoder, of training, of decoding and of topics.
    for file, names in {
        "decoders.py": ["gate_size"],
        "settings.py": ["clip_norm", "temperature", "neighbours"],
    }.items():
        source = package / "config" / file
        text, count = re.subn(rf'\n    ({"|".join(names)}): .*\n    """.*"""', "", source.read_text())
        assert count == len(names)
        source.write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, root)))}
    done = subprocess.run([sys.executable, "-c", OPEN_ALL], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    status, (model_id,) = ray_caption.status("work"), set(rows("free").model_id)
    assert json.loads(done.stdout) == [model_id, *status["topics"], 0, 3, list(status["runs"]), ["tune"]]


def test_a_half_done_search_resumes(released, release, ray_cluster):
    first, second = (Path(f"work/runs/tune/trials/{number:04}/run.json") for number in (1, 2))
    whole_trial, first_epoch = first.stat().st_mtime_ns, json.loads(second.read_text())["epochs"]
    found = ray_caption.tune("work", model=JOB["model"], train=JOB["train"], **JOB["tune"])
    assert sorted((row["trial"], row["epochs"]) for row in found.trials) == [(1, 3), (2, 3)]
    assert first.stat().st_mtime_ns == whole_trial
    assert json.loads(second.read_text())["epochs"][:1] == first_epoch
    assert json.loads(second.read_text())["model"]["gate_penalty"] == {"4f5699d": 0, "1eeed85": 0.01}[release]
