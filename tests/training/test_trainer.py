import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ray_caption
from ray_caption import InputError, RayCaptionError
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.models.decoders.simnet import SimNet
from ray_caption.storage.tables import read_parquet
from ray_caption.training.finishing import calibration
from ray_caption.training.loop import trainer, validation
from tests.support import local
from tests.support.scenes import write_dataset
from tests.support.tiny import SIZES


def stop_at(last):
    def stop(step, steps):
        if step == last:
            raise KeyboardInterrupt

    return stop


@pytest.mark.parametrize(("minutes", "precision", "next_step"), [(3, "auto", 7), (0, "auto", 9), (0, "float16", 9)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(train, work, minutes, precision, next_step):
    settings = {"precision": precision, "gate_warm_up": 3}
    train(name="unbroken", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(stop_at(8), name="broken", checkpoint_minutes=minutes, **settings)
    assert ray_caption.status(work)["runs"]["broken"] | {"validation_cider": 0} == {
        "state": "stopped",
        "epochs": 2,
        "upper_bound": False,
        "planned_epochs": 4,
        "validation_cider": 0,
    }
    steps = []
    train(lambda step, _: steps.append(step), name="broken", **settings)
    assert steps == list(range(next_step, 13))
    broken, unbroken = (load_file(work / "runs" / name / "checkpoint.safetensors") for name in ("broken", "unbroken"))
    records = [TrainingRun.from_bytes(each.pop("run").numpy().tobytes(), "") for each in (broken, unbroken)]
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    assert [e.loss for e in records[0].epochs] == pytest.approx([e.loss for e in records[1].epochs])
    assert [path.name for path in (work / "runs/broken").glob("*.safetensors")] == ["checkpoint.safetensors"]


def test_workers_pause_after_the_epoch_when_asked(train, work):
    def ask(step, _):
        if step == 4:
            (work / "runs/default/_ray").mkdir()
            (work / "runs/default/_ray/pause").touch()

    assert train(ask).epochs == 2


def test_a_run_keeps_its_gate_penalty_until_it_is_given_another(train, work):
    penalties = []
    for epochs, given in enumerate([{"gate_penalty": 0.5}, {}, {"gate_penalty": 0.2}], 1):
        train(model=SIZES | given, epochs=epochs)
        penalties.append(json.loads((work / "runs/default/run.json").read_text())["model"]["gate_penalty"])
    assert penalties == [0.5, 0.5, 0.2]


def test_a_run_outlives_a_changed_default_but_not_a_setting_that_is_taken_back(train, work):
    train(epochs=1, clip_norm=2)
    record = work / "runs/default/run.json"
    content = json.loads(record.read_text())
    content["train"]["label_smoothing"], content["model"]["gate_size"] = 0.3, 7  # As if these had been the defaults.
    record.write_text(json.dumps(content))
    with pytest.raises(InputError, match="trained with clip norm 2.0, not 1.0[.]"):
        train(epochs=2)
    train(epochs=2, clip_norm=2)
    run = TrainingRun.load(str(record))
    assert (len(run.epochs), run.train.label_smoothing, run.model.gate_size) == (2, 0.3, 7)


def test_another_batch_size_resumes_at_the_same_share_of_the_epoch(train):
    with pytest.raises(KeyboardInterrupt):
        train(stop_at(2), checkpoint_minutes=0)
    steps = []
    train(lambda step, _: steps.append(step), batch_size=4, epochs=1)
    assert steps == [5, 6]


def test_each_image_is_learned_once_in_an_epoch_that_changes_its_batch_size(train, monkeypatch):
    train_epoch, used = trainer.Trainer.train_epoch, []

    def noted(batches):
        for images, inputs in batches:
            used.extend(images.tolist())
            yield images, inputs

    monkeypatch.setattr(trainer.Trainer, "train_epoch", lambda self, some, plan: train_epoch(self, noted(some), plan))
    for batch_size, last_step in [(8, 1), (3, 5)]:
        with pytest.raises(KeyboardInterrupt):
            train(stop_at(last_step), batch_size=batch_size, checkpoint_minutes=0)
    train(batch_size=5, epochs=1)
    assert len(used) == len(set(used)) == 24


def test_tensorboard_reads_each_point_once_after_a_resume(train, work):
    with pytest.raises(KeyboardInterrupt):
        train(stop_at(8))
    train()
    curves = EventAccumulator(str(work / "runs/default/tensorboard")).Reload()
    epochs = TrainingRun.load(str(work / "runs/default/run.json")).epochs
    for name, field in {"train/loss": "loss", "validation/CIDEr": "cider"}.items():
        assert [point.step for point in curves.Scalars(name)] == [24, 48, 72, 96]
        assert [point.value for point in curves.Scalars(name)] == pytest.approx([getattr(e, field) for e in epochs])


def test_one_caption_an_image_is_enough(train, work, tmp_path, tiny_model):
    listed = write_dataset(tmp_path / "single", 120, 12) / "dataset_scenes.json"
    content = json.loads(listed.read_text())
    for image in content["images"]:
        del image["sentences"][1:]
    listed.write_text(json.dumps(content))
    ray_caption.prepare(listed, work)
    local.extract(work)
    local.topics(work, learning_rate=0.05)
    assert train(model=SIZES, epochs=12, learning_rate=0.02, self_critical_epochs=1).validation_cider > 7


def test_the_gate_is_held_at_first_and_never_when_captioning(train, monkeypatch):
    merge, gates = SimNet.merge, {True: [], False: []}

    def watched(self, *parts):
        merged, gate, log_odds = merge(self, *parts)
        gates[self.training].append(float((gate.detach() - 0.5).abs().max()))
        return merged, gate, log_odds

    monkeypatch.setattr(SimNet, "merge", watched)
    train(epochs=1, gate_warm_up=1e6, precision="float32")
    assert max(gates[True]) < 1e-5 < min(gates[False])


def test_training_stops_early_and_keeps_the_best_model(train, work, monkeypatch):
    scores = iter([0.2, 0.5, 0.4, 0.3, 0.9])
    monkeypatch.setattr(validation, "cider", lambda captions, references: next(scores))
    summary = train(epochs=9, patience=2)
    assert (summary.epochs, summary.best_epoch, summary.validation_cider) == (4, 2, 0.5)
    assert load_model(summary.model).description.scores == {"val_CIDEr": 0.5}
    assert train(pytest.fail, epochs=9, patience=2) == summary


def test_a_run_can_be_lengthened_but_not_mixed(train, work, tmp_path):
    train(epochs=1)
    assert train(epochs=2, batch_size=6).epochs == 2
    with pytest.raises(InputError, match="learning rate 0.00378, not 0.1.*overwrite=True"):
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


def test_a_diverged_run_says_why_and_keeps_its_best_model(train, work, monkeypatch):
    monkeypatch.setattr(trainer, "lr_at", lambda epochs, settings: 1e38 if epochs >= 2 else 1e-3)
    with pytest.raises(
        RayCaptionError, match=r"of epoch 3. .* lower train.learning_rate. The model of epoch \d is kept"
    ):
        train(checkpoint_minutes=0)
    for name in ("model/weights", "checkpoint"):
        assert all(value.isfinite().all() for value in load_file(work / f"runs/default/{name}.safetensors").values())


def test_a_grid_that_overflowed_is_named(train, work):
    folder = WorkDir(str(work))
    table = folder.features(folder.latest("features"))
    rows = read_parquet(part := table.parts()[0]).to_pylist()
    spoilt = next(row for row in rows if row["uri"].endswith("/3.jpg"))
    spoilt["grid"] = np.float16("inf").tobytes() + spoilt["grid"][2:]
    table.write_part(part, pa.Table.from_pylist(rows, table.schema))
    with pytest.raises(RayCaptionError, match="The grid of .*/3.jpg is not finite"):
        train()
