"""Folders written by each release, whose code is taken from this repository's history."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.scenes import write_dataset
from tests.support.tiny import SIZES, write_backbone

RELEASES = ("4f5699d", "1eeed85")
HERE = Path(__file__).parent
ALL_PHASES = {"fine_tune_epochs": 1, "self_critical_epochs": 1, "visual_attention_first": False}
JOB = {
    "model": SIZES,
    "train": {"epochs": 3, "patience": 9, "batch_size": 8, "learning_rate": 0.02, "precision": "float32"},
    # For each run, the steps after which the release is stopped, and its own settings. An epoch has three steps.
    "runs": {
        "whole": (None, {}),
        "phases": (None, {"self_critical_epochs": 1, "self_critical_rate": 1}),  # The rate spoils the model.
        "half": (5, {}),
        "in-first-phase": (5, ALL_PHASES),
        "in-fine-tuning": (11, ALL_PHASES),
        "in-last-phase": (14, ALL_PHASES),
    },
    "tune": {"space": {"model.dropout": {"grid": [0.0, 0.1]}}, "grace_epochs": 3},
}


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def run_release(release, tmp_path_factory):
    archive = subprocess.run(["git", "archive", release, "ray_caption"], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {release}")
    package = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as members:
        members.extractall(package, filter="data")

    def run(*arguments, **variables):
        command = [sys.executable, HERE / "store_with_release.py", release, *arguments]
        environment = os.environ | variables | {"PYTHONPATH": str(package)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture(scope="session")
def released_folder(run_release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    write_dataset(folder / "data", 24, 5)
    write_backbone(folder / "backbone")
    (folder / "job.json").write_text(json.dumps(JOB))
    (folder / "list.csv").write_text("path,confidence\n" + "".join(f"data/photos/{n}.jpg,0.{n}\n" for n in range(4)))
    run_release("tiny", folder)
    return folder


@pytest.fixture
def released(released_folder, monkeypatch):
    """Enters the release's folder. It holds absolute paths, so tests share it, and each changes its own part."""
    monkeypatch.chdir(released_folder)
    return released_folder
