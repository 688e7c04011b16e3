"""The real stages on real Ray, on generated scenes."""

import random
import shutil

import pandas as pd
import pytest
import yaml

import ray_caption
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun, own_model_folder
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.storage import files
from ray_caption.storage.tables import read_parquet
from tests.support.scenes import PLACES, THINGS, write_dataset, write_photos
from tests.support.tiny import SIZES

TRAINING = {"epochs": 12, "patience": 12, "learning_rate": 0.02, "workers": 1}


@pytest.fixture(scope="module")
def job(ray_cluster, tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("job")
    content = {
        "workdir": str(folder / "work"),
        "prepare": {"datasets": str(write_dataset(folder / "data", 240, 25, 48))},
        "extract": {"backbone": str(tiny_backbone)},
        "topics": {"learning_rate": 0.05},
        "model": SIZES,
        "train": TRAINING,
        "caption": {"split": "test", "output": str(folder / "captions")},
        "evaluate": None,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(content))
    return folder, ray_caption.run(folder / "job.yaml")


def share_named_right(model, folder):
    expected = write_photos(folder / "unseen", range(1000, 1060))
    ray_caption.caption(folder / "unseen", folder / "out", model=model)
    return sum(row.caption == expected[row.uri] for row in pd.read_parquet(folder / "out").itertuples()) / 60


def test_the_model_names_unseen_scenes(job, tmp_path):
    _, results = job
    assert set(results["topics"].words) == {*THINGS, *PLACES}
    assert results["evaluate"]["Bleu_4"] > 0.9
    assert share_named_right(results["train"].model, tmp_path) >= 0.9


@pytest.mark.slow
def test_it_fails_to_when_the_features_are_shuffled(job, tmp_path):
    work = WorkDir(
        str(shutil.copytree(job[0] / "work", tmp_path / "work", ignore=shutil.ignore_patterns("topics", "runs")))
    )
    features = work.features(work.latest("features"))
    for part in features.parts():
        rows = read_parquet(part)
        order = random.Random(0).sample(range(len(rows)), len(rows))
        features.write_part(part, rows.drop_columns("grid").append_column("grid", rows["grid"].take(order)))
    ray_caption.topics(work.path, learning_rate=0.05)
    assert share_named_right(ray_caption.train(work.path, model=SIZES, **TRAINING).model, tmp_path) <= 0.3


def test_a_second_run_has_nothing_to_do(job):
    folder, first = job
    content = yaml.safe_load((folder / "job.yaml").read_text())
    del content["evaluate"]
    (folder / "again.yaml").write_text(yaml.safe_dump(content))
    learned = [
        info for kind in ("topics", "runs") for info in files.walk(f"{folder}/work/{kind}") if ".safet" in info.path
    ]
    again = ray_caption.run(folder / "again.yaml")
    assert (again["extract"].planned, again["caption"].planned, again["train"]) == (0, 0, first["train"])
    assert [files.stat(info.path) for info in learned] == learned != []


@pytest.mark.slow
def test_two_workers_score_every_validation_image_and_fine_tune_from_pixels(job, tmp_path):
    settings = TRAINING | {
        "name": "tuned",
        "workers": 2,
        "fine_tune_epochs": 2,
        "fine_tune_rate": 1e-3,
        "visual_attention_first": False,
    }
    ray_caption.train(job[0] / "work", model=SIZES, **settings)
    first_phase = TrainingRun.load(str(job[0] / "work/runs/tuned.frozen/run.json"))
    assert [epoch.validated for epoch in first_phase.epochs] == [25] * 12
    tuned = own_model_folder(str(job[0] / "work/runs/tuned"))
    assert load_model(tuned).tuned_backbone()
    assert share_named_right(tuned, tmp_path) >= 0.8


@pytest.mark.slow
def test_a_few_dozen_images_with_everything_on_s3(ray_cluster, bucket, tiny_backbone, tmp_path):
    data = write_dataset(tmp_path / "data", 31, 5)
    (data / "photos/0.jpg").write_text("not a photo")
    for info in files.walk(str(data)):
        files.write_bytes(info.path.replace(str(tmp_path), bucket), files.read_bytes(info.path))
    work = f"{bucket}/mon été 100%"
    ray_caption.prepare(f"{bucket}/data", work)
    assert ray_caption.extract(work, backbone=tiny_backbone).failures == {"corrupt": 1}
    assert set(ray_caption.topics(work).words) == {*THINGS, *PLACES}
    assert ray_caption.train(work, model=SIZES, epochs=1, workers=2).model == f"{work}/runs/default/model"
    assert ray_caption.train(work, model=SIZES, epochs=2, workers=1).epochs == 2
    assert [epoch.validated for epoch in TrainingRun.load(f"{work}/runs/default/run.json").epochs] == [5, 5]
    assert ray_caption.status(work)["runs"]["default"]["state"] == "finished"
