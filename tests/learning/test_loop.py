import pytest
import torch
from safetensors.torch import load_file

import ray_caption
from ray_caption import InputError, RayCaptionError
from ray_caption.learning import loop
from ray_caption.learning.history import TrainingRun
from ray_caption.models.folder import load_model
from ray_caption.stages import calibration
from tests.support.tiny import SIZES


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train, work):
    def stop(step, steps):
        if step == 8:
            raise KeyboardInterrupt

    train(name="unbroken")
    with pytest.raises(KeyboardInterrupt):
        train(stop, name="broken")
    assert ray_caption.status(work)["runs"]["broken"] | {"validation_cider": 0} == {
        "state": "stopped",
        "epochs": 2,
        "upper_bound": False,
        "planned_epochs": 4,
        "validation_cider": 0,
    }
    steps = []
    train(lambda step, _: steps.append(step), name="broken")
    assert steps == list(range(7, 13))
    broken, unbroken = (load_file(work / "runs" / name / "checkpoint.safetensors") for name in ("broken", "unbroken"))
    del broken["run"], unbroken["run"]
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)


def test_training_stops_early_and_keeps_the_best_model(train, work, monkeypatch):
    scores = iter([0.2, 0.5, 0.4, 0.3, 0.9])
    monkeypatch.setattr(loop, "cider", lambda captions, references: next(scores))
    summary = train(epochs=9, patience=2)
    assert (summary.epochs, summary.best_epoch, summary.validation_cider) == (4, 2, 0.5)
    assert load_model(summary.model).description.scores == {"val_CIDEr": 0.5}
    assert train(pytest.fail, epochs=9, patience=2) == summary


def test_a_run_can_be_lengthened_but_not_mixed(train, work, tmp_path):
    train(epochs=1)
    assert train(epochs=2, batch_size=6).epochs == 2
    with pytest.raises(InputError, match="learning rate 0.002, not 0.1.*--overwrite"):
        train(learning_rate=0.1)
    with pytest.raises(InputError, match="hidden size 32, not 8"):
        train(model=SIZES | {"dropout": 0.2, "hidden_size": 8})
    ray_caption.prepare(tmp_path / "data", work, min_count=15)
    with pytest.raises(InputError, match="other images, captions or topics"):
        train()
    train(epochs=1, overwrite=True)
    assert len(TrainingRun.load(str(work / "runs/default/run.json")).epochs) == 1


def test_training_ends_with_a_calibration_when_the_photos_are_at_hand(train, tmp_path, caplog):
    (tmp_path / "data/photos").rename(tmp_path / "away")
    uncalibrated = load_model(train(epochs=1).model)
    assert uncalibrated.calibration is None and "will caption in float32" in caplog.text
    (tmp_path / "away").rename(tmp_path / "data/photos")
    calibrated = load_model(train(pytest.fail, epochs=1).model)
    assert calibrated.calibration and calibrated.id == uncalibrated.id


def test_a_backbone_that_int8_would_spoil_is_not_calibrated(train, monkeypatch, caplog):
    monkeypatch.setattr(calibration, "SAFE_WEIGHT", 1)
    assert load_model(train(epochs=1).model).calibration is None
    assert "its grids move too far" in caplog.text


def test_a_diverged_run_says_so(train):
    with pytest.raises(RayCaptionError, match="loss became.*learning_rate"):
        train(learning_rate=1e38)
