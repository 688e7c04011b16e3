import json

import pytest
import safetensors.torch

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.training.loop import validation
from tests.support import local
from tests.support.scenes import write_dataset
from tests.support.tiny import SIZES, write_backbone


@pytest.mark.parametrize("decoder", ["simnet", "attfcn"])
def test_the_vocabulary_grows_and_what_was_learned_is_kept(train, work, tmp_path, decoder):
    first = train(name="first", model=SIZES | {"decoder": decoder}, epochs=2).model
    listed = write_dataset(tmp_path / "own", 24, 5) / "dataset_scenes.json"
    listed.write_text(json.dumps(json.loads(listed.read_text().replace("on the", "resting upon"))))
    ray_caption.prepare(listed, work, min_count=1)
    local.extract(work, model=first)

    old, new = load_model(first), load_model(train(model={}, start_from=first, epochs=1, learning_rate=1e-9).model)
    assert new.description.vocabulary == [*old.description.vocabulary, "resting", "upon"]
    assert {"ball", "grass"} <= set(old.description.nouns) <= set(new.description.nouns)
    assert new.description.settings == old.description.settings
    before, after = (safetensors.torch.load(model.weights) for model in (old, new))
    assert all((after[name][: len(value)] - value).abs().max() < 1e-6 for name, value in before.items())

    train(name="own", model={"dropout": 0.1}, start_from=first, epochs=25, patience=25, learning_rate=0.02)
    assert all("resting upon" in caption for caption in ray_caption.analyse(work, name="own").captions.values())


def test_a_run_that_falls_below_its_start_keeps_the_start(train, work, caplog):
    first = train(name="first", epochs=12, patience=12, learning_rate=0.02)
    assert TrainingRun.load(f"{work}/runs/first/run.json").cider_at_start is None
    harmful = {"model": {}, "start_from": first.model, "learning_rate": 1.0, "schedule": "constant"}
    with caplog.at_level("INFO", "ray_caption"):
        kept = train(epochs=1, **harmful)
    assert TrainingRun.load(f"{work}/runs/default/run.json").best_cider < first.validation_cider
    assert (kept.best_epoch, kept.validation_cider) == (0, pytest.approx(first.validation_cider))
    assert load_model(kept.model).id == load_model(first.model).id and load_model(kept.model).confidence
    assert ray_caption.status(work)["runs"]["default"]["validation_cider"] == kept.validation_cider
    assert "still has the start's weights" in (work / "runs/default/model/README.md").read_text()
    assert f"Before the first epoch: validation CIDEr {first.validation_cider:.3f}" in caplog.text
    assert "No epoch validates as well as the start" in caplog.text
    train(epochs=2, **harmful)
    assert TrainingRun.load(f"{work}/runs/default/run.json").cider_at_start == pytest.approx(first.validation_cider)

    caplog.clear()
    train(name="still", model={}, start_from=first.model, epochs=1, learning_rate=1e-9)
    assert "No epoch" not in caplog.text


@pytest.mark.parametrize(("scores", "best_epoch"), [([0.5, 0.1, 0.4, 0.3], 0), ([0.5, 0.1, 0.6, 0.3], 2)])
def test_an_epoch_replaces_the_start_only_if_it_is_better(train, tiny_model, monkeypatch, scores, best_epoch):
    remaining = iter(scores)
    monkeypatch.setattr(validation, "cider", lambda captions, references: next(remaining))
    train(model={}, start_from=tiny_model, epochs=1)
    kept = train(model={}, start_from=tiny_model, epochs=3)
    assert (kept.best_epoch, kept.validation_cider) == (best_epoch, max(scores))


def test_no_epochs_go_straight_to_the_last_phase(train, work, tiny_model):
    assert train(model={}, start_from=tiny_model, epochs=0, self_critical_epochs=2).epochs == 2
    assert [path.name for path in (work / "runs").iterdir()] == ["default"]
    with pytest.raises(InputError, match="can be 0 only with train.start_from"):
        train(name="other", epochs=0, self_critical_epochs=2)


def test_a_start_that_does_not_fit_is_refused(train, work, tiny_model, tmp_path):
    with pytest.raises(InputError, match="hidden size 32, not 64"):
        train(model={"hidden_size": 64}, start_from=tiny_model)
    train(model=SIZES, epochs=1)
    with pytest.raises(InputError, match="or from another model"):
        train(model=SIZES, start_from=tiny_model)
    local.extract(work, backbone=write_backbone(tmp_path / "other", size=16))
    local.topics(work)
    with pytest.raises(InputError, match="First run: ray-caption extract .* --model"):
        train(name="other", model={}, start_from=tiny_model)


def test_a_skipped_stage_is_named_with_its_model(tmp_path):
    ray_caption.prepare(write_dataset(tmp_path / "data", 6, 2), tmp_path / "work", min_count=1)
    with pytest.raises(InputError, match=r"features yet. First run: ray-caption extract \S+ --model resnet50$"):
        local.train(tmp_path / "work", start_from="resnet50")


def test_new_topics_and_an_early_stop_are_explained(train, work, caplog):
    with caplog.at_level("INFO", "ray_caption"):
        assert train(epochs=30, patience=1).epochs < 30
    assert "Stopping early" in caplog.text
    local.topics(work)
    with pytest.raises(InputError, match="before the topics were made anew"):
        train(epochs=30, patience=1)
