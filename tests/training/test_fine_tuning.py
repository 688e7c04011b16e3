import itertools
import json

import pandas as pd
import pytest
import safetensors.torch
import torch

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.training.loop import validation
from ray_caption.training.loop.fine_tuning import augment
from ray_caption.training.loop.schedule import Schedule, lr_at
from tests.support import local
from tests.support.tiny import SIZES

TWO_PHASES = {"epochs": 2, "fine_tune_epochs": 2, "fine_tune_rate": 1e-3, "visual_attention_first": False}


def changed_weights(folder):
    model = load_model(folder)
    sources = fetch_pinned_backbone(model.description.backbone), model.tuned_backbone()
    before, after = (safetensors.torch.load(source.weights) for source in sources)
    assert before.keys() == after.keys()
    return {name for name in before if not before[name].equal(after[name])}, set(before)


@pytest.fixture
def each_epoch_is_better(monkeypatch):
    """So that the run's model is the fine-tuned one."""
    scores = itertools.count(1)
    monkeypatch.setattr(validation, "cider", lambda captions, references: next(scores))


def test_the_papers_schedule(train, work, photos, tmp_path, each_epoch_is_better):
    trained = train(**TWO_PHASES, learning_rate=0.02)
    first = load_model(str(work / "runs/default.frozen/model"))
    assert not any("put_attention" in name for name in safetensors.torch.load(first.weights))
    embeddings = [safetensors.torch.load(m.weights)["decoder.embed.weight"] for m in (first, load_model(trained.model))]
    assert 0 < (embeddings[0] - embeddings[1]).abs().max() < 0.02, "the second phase goes on from the first"
    changed, names = changed_weights(trained.model)
    assert changed == {name for name in names if name.endswith(("weight", "bias")) and not name.startswith("fc.")}

    local.caption(work / "corpus.parquet", tmp_path / "out", split="val", model=trained.model)
    written = pd.read_parquet(tmp_path / "out")
    assert dict(zip(written.image_id, written.caption, strict=True)) == ray_caption.analyse(work).captions
    local.caption(
        work / "corpus.parquet",
        tmp_path / "first",
        split="val",
        model=work / "runs/default.frozen/model",
        precision="float32",
    )
    assert list(map(list, written.topics)) == list(map(list, pd.read_parquet(tmp_path / "first").topics))


def test_real_fine_tuning_changes_the_chosen_layers_and_no_others(
    train, work, real_data, real_backbone, tmp_path, each_epoch_is_better
):
    coco = json.loads(next(real_data.glob("coco/**/*.json")).read_text())
    images = {image["id"]: image for image in coco["images"][:10]}
    subset = {
        "images": list(images.values()),
        "annotations": [a for a in coco["annotations"] if a["image_id"] in images],
    }
    (tmp_path / "subset.json").write_text(json.dumps(subset))
    ray_caption.prepare(tmp_path / "subset.json", work, images=real_data / "coco", min_count=1)
    local.extract(work, model="resnet50")
    trained = train(model=SIZES, epochs=1, fine_tune_epochs=1, fine_tune_layers=["layer4.2", "layer3.5.conv1"])
    tuned = {
        f"layer4.2.{part}{n}.{kind}"
        for n in "123"
        for part, kind in [("conv", "weight"), ("bn", "weight"), ("bn", "bias")]
    }
    assert changed_weights(trained.model)[0] == tuned | {"layer3.5.conv1.weight"}


def test_a_resumed_second_phase_ends_as_an_unbroken_one(train, work):
    steps = []

    def stop(step, _):
        steps.append(step)
        if len(steps) == 11:
            raise KeyboardInterrupt

    train(name="unbroken", **TWO_PHASES)
    with pytest.raises(KeyboardInterrupt):
        train(stop, name="broken", **TWO_PHASES)
    train(stop, name="broken", **TWO_PHASES)
    assert steps[11:] == [4, 5, 6]
    broken, unbroken = (
        safetensors.torch.load_file(work / "runs" / name / "checkpoint.safetensors") for name in ("broken", "unbroken")
    )
    del broken["run"], unbroken["run"]
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)


def test_a_finished_first_phase_is_neither_lengthened_nor_repeated(train):
    trained, steps = train(**TWO_PHASES), []
    assert train(pytest.fail, **TWO_PHASES | {"epochs": 5}) == trained
    train(lambda step, _: steps.append(step), **TWO_PHASES | {"fine_tune_rate": 1e-4}, overwrite=True)
    assert steps == [1, 2, 3, 4, 5, 6]
    train(lambda step, _: steps.append(step), **TWO_PHASES, learning_rate=0.01, overwrite=True)
    assert len(steps) == 18


def test_mistakes_are_refused_before_the_first_phase(train, work):
    with pytest.raises(InputError, match="no layer layer9 .* It has conv1, bn1, layer1"):
        train(pytest.fail, **TWO_PHASES, fine_tune_layers="layer9")
    train(epochs=1)
    with pytest.raises(InputError, match="was trained with input attention True, not False"):
        train(pytest.fail, **TWO_PHASES)
    assert len(TrainingRun.load(str(work / "runs/default/run.json")).epochs) == 1


def test_a_vanished_photo_is_named(train, photos):
    (photos / "3.jpg").unlink()
    with pytest.raises(InputError, match="Fine-tuning needs every photo.*3.jpg"):
        train(**TWO_PHASES)


def test_augmentation_crops_and_mirrors():
    torch.manual_seed(0)
    ramps = augment(torch.arange(100.0).view(1, 1, 100, 1).expand(40, 100, 100, 3))[:, 0, :, 0]
    spans = ramps[:, -1] - ramps[:, 0]
    assert 10 < (spans < 0).sum() < 30
    assert 84 <= spans.abs().min() < 90 < spans.abs().max() <= 99


def test_a_decaying_rate_halves_in_its_half_life():
    assert [lr_at(n, Schedule("decay", 8, 100, half_life=50)) for n in (0, 50, 100)] == [8, 4, 2]
    assert lr_at(7, Schedule("constant", 8, 100, half_life=50)) == 8
