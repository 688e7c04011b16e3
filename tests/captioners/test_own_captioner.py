"""python: models, with the shipped example and some faulty ones."""

import sys
from pathlib import Path

import pytest
from PIL import Image

import ray_caption
from ray_caption import InputError, TemporaryError
from tests.support import local
from tests.support.local import rows_by_name
from tests.support.scenes import write_strips

EXAMPLES = Path(__file__).parents[2] / "examples"
FAULTY = """
def Picky(device):
    def caption(images, prompts):
        if any(image.width == 11 for image in images):
            raise KeyError("eleven")
        return ["" if image.width == 12 else "Fine." for image in images]
    return caption

def Remote(device):
    import requests
    faults = {
        10: requests.ConnectionError("down"),
        11: MemoryError(),
        12: ValueError("400 for https://api.invalid/v1/caption?key=planted"),
    }
    return lambda images, prompts: [faults.get(image.width, "Fine.") for image in images]

def Crashing(device):
    import os
    return lambda images, prompts: [os._exit(1) if image.width == 11 else "Fine." for image in images]

def Short(device):
    return lambda images, prompts: ["Only one."]

def Broken(device):
    raise OSError("no weights")
"""


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "faulty.py").write_text(FAULTY)
    return write_strips(tmp_path / "photos", [10, 11, 12, 60])


def test_the_example_runs_on_ray_from_its_folder(ray_cluster, photos, out, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    Image.new("RGB", (9, 9)).save(photos / "black.png")
    run = ray_caption.caption(photos, out, model="python:colour_captioner:Colours")
    rows = rows_by_name(out)
    assert (run.succeeded, run.doubtful, run.failures) == (4, 3, {"refused": 1})
    assert (rows["60"]["caption"], rows["60"]["confidence"]) == ("A mostly red photo.", pytest.approx(2 / 3, abs=0.01))
    assert "the photo is black" in rows["black"]["error"]


def test_an_exception_costs_only_the_row_that_raised_it(photos, out):
    local.caption(photos, out, model="python:faulty:Picky")
    kinds = {name: row["error_kind"] for name, row in rows_by_name(out).items()}
    assert kinds == {"10": None, "11": "refused", "12": "no_caption", "60": None}


def test_an_output_alone_imports_nothing(photos, out, monkeypatch):
    local.caption(photos, out, model="python:faulty:Picky", limit=1)
    monkeypatch.delitem(sys.modules, "faulty")
    for settings in ({}, {"upgrade": True}):
        with pytest.raises(InputError, match="Name it again"):
            local.caption(photos, out, **settings)
    assert ray_caption.status(out)["succeeded"] == ray_caption.export(out, "html", "gallery.html") == 1
    assert "faulty" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("faulty", "a module and a class"),
        ("absent:Model", "No module named"),
        ("faulty:Absent", "has no attribute"),
        ("faulty:Short", "one result for each image"),
        ("faulty:Broken", "OSError: no weights"),
    ],
)
def test_a_faulty_captioner_stops_the_job_with_its_cause(photos, out, name, message):
    with pytest.raises(InputError, match=message):
        local.caption(photos, out, model=f"python:{name}")


def test_passing_faults_are_tried_again_and_no_secret_of_an_exception_is_stored(photos, out):
    with pytest.raises(TemporaryError):
        local.caption(photos, out, model="python:faulty:Remote")
    rows = rows_by_name(out)
    kinds = {name: row["error_kind"] for name, row in rows.items()}
    assert kinds == {"10": "unreachable", "11": "out_of_memory", "12": "refused", "60": None}
    assert "planted" not in str(rows) and "https://api.invalid/v1/caption" in rows["12"]["error"]


def test_a_photo_that_crashes_the_process_costs_only_its_row(ray_cluster, photos, out):
    run = ray_caption.caption(photos, out, model="python:faulty:Crashing", workers=1)
    assert (run.succeeded, run.failures) == (3, {"refused": 1})
    assert "crashed" in rows_by_name(out)["11"]["error"]


@pytest.mark.parametrize("edited", ["wording", "edited"])
def test_an_edit_is_noticed_without_a_version(photos, out, edited, monkeypatch):
    Path("wording.py").write_text("def words():\n    return 'A photo.'\n")
    Path("edited.py").write_text("from wording import words\nModel = lambda device: lambda images, _: [words()] * 4\n")
    try:
        local.caption(photos, out, model="python:edited:Model")
        assert local.caption(photos, out, model="python:edited:Model").planned == 0
        Path(f"{edited}.py").write_text(Path(f"{edited}.py").read_text() + "STYLE = 'terse'\n")
        with pytest.raises(InputError, match="made with revision"):
            local.caption(photos, out, model="python:edited:Model")
        assert local.caption(photos, out, model="python:edited:Model", upgrade=True).succeeded == 4
    finally:
        del sys.modules["edited"], sys.modules["wording"]


def test_an_output_without_a_recorded_revision_goes_on(photos, out, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("ray_caption.captioners.prompted.own._code_hash", lambda modules: None)
        local.caption(photos, out, model="python:faulty:Picky")
    assert local.caption(photos, out, model="python:faulty:Picky").planned == 0
