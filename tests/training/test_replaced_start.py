"""A bundled name comes to mean other weights, and nothing records what it meant before."""

import shutil

import pytest

from ray_caption import InputError
from ray_caption.artifacts import model_folder
from ray_caption.artifacts.model_folder import load_model
from tests.support import local
from tests.support.tiny import write_model
from tests.training.test_trainer import stop_at

SETTINGS = {"model": {}, "start_from": "tiny", "epochs": 2, "checkpoint_minutes": 0}


@pytest.fixture
def replace_bundled(tmp_path, tiny_model, tiny_backbone, monkeypatch):
    monkeypatch.setattr(model_folder, "_BUNDLED", tmp_path / "bundled")
    bundled = shutil.copytree(tiny_model, tmp_path / "bundled/tiny")
    return lambda: write_model(bundled, tiny_backbone, seed=1, gate_size=5)


@pytest.mark.parametrize("last_step", [2, 5])
def test_a_run_resumes_from_its_own_description(train, work, replace_bundled, last_step):
    earlier, steps = load_model("tiny").id, []
    unbroken = train(name="unbroken", **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        train(stop_at(last_step), **SETTINGS)
    replace_bundled()
    local.extract(work, model="tiny")  # As a job file would. It stores the new model's topics.
    resumed = load_model(train(lambda step, _: steps.append(step), **SETTINGS).model)
    assert steps == list(range(last_step + 1, 7))
    assert resumed.description.started_from.id == earlier and resumed.id == load_model(unbroken.model).id
    again = load_model(train(**SETTINGS, overwrite=True).model)
    assert again.description.started_from.id == load_model("tiny").id != earlier


def test_a_first_epoch_that_left_no_model_starts_again(train, work, replace_bundled, caplog):
    steps = []
    with pytest.raises(KeyboardInterrupt):
        train(stop_at(2), **SETTINGS)
    shutil.rmtree(work / "runs/default/model")
    replace_bundled()
    train(lambda step, _: steps.append(step), **SETTINGS)
    assert steps == [1, 2, 3, 4, 5, 6] and "starts again" in caplog.text


def test_an_output_goes_on_with_its_copy_only_under_the_name_that_it_began_with(
    photos, tmp_path, tiny_model, replace_bundled
):
    earlier = load_model("tiny").id
    for output, model in {"named": "tiny", "other": tiny_model}.items():
        local.caption(photos, tmp_path / output, model=model, limit=2)
    replace_bundled()
    assert local.caption(photos, tmp_path / "named", model="tiny", limit=3).planned == 1
    assert {row["model_id"] for row in local.rows_by_name(tmp_path / "named").values()} == {earlier}
    with pytest.raises(InputError, match="holds captions made with model"):
        local.caption(photos, tmp_path / "other", model="tiny")
    assert local.caption(photos, tmp_path / "named", model="tiny", limit=3, upgrade=True).planned == 3
