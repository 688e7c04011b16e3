import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ray_caption
from ray_caption.cli import results
from ray_caption.metrics.quality import rank_correlation
from ray_caption.training.finishing.confidence import _logistic_regression
from tests.support import local
from tests.support.scenes import write_dataset, write_photos
from tests.support.tiny import SIZES


@pytest.fixture
def mixed(tmp_path):
    """Scenes that the model has not seen, and four images that are no scenes at all."""
    write_photos(tmp_path / "mixed", range(1000, 1040))
    stripes = np.indices((48, 48)).sum(axis=0) // 6 % 2 * 255
    for name, colour in {"yellow": (255, 255, 0), "cyan": (0, 255, 255), "grey": (128, 128, 128)}.items():
        Image.new("RGB", (48, 48), colour).save(tmp_path / f"mixed/0-{name}.png")
    Image.fromarray(stripes.astype(np.uint8)).save(tmp_path / "mixed/0-stripes.png")
    return tmp_path / "mixed"


def test_what_the_model_never_learned_is_doubtful_wherever_captions_show(
    trained_model, mixed, tmp_path, caplog, capsys
):
    caplog.set_level(logging.INFO, "ray_caption")
    run = local.caption(mixed, out := tmp_path / "out", model=trained_model, precision="float32")
    rows = pd.read_parquet(out)
    doubtful, is_scene = rows.confidence < 0.5, rows.uri.str.endswith(".jpg")
    assert rows.confidence.between(0, 1).all()
    assert doubtful[~is_scene].all() and doubtful[is_scene].mean() <= 0.2

    assert run.doubtful == ray_caption.status(out)["doubtful"] == doubtful.sum()
    results.show("status", ray_caption.status(out))
    results.show_captions(str(out), 100)
    printed = capsys.readouterr().out
    assert all(f"44 done ({run.doubtful} doubtful)" in text for text in (caplog.text, printed))
    assert printed.count("[doubtful: 0.") == run.doubtful
    ray_caption.export(out, "html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count(">doubtful</mark>") == 2 * run.doubtful

    alone = ray_caption.Captioner(trained_model, precision="float32").caption(rows.uri[7])
    assert alone.confidence == pytest.approx(rows.confidence[7], abs=1e-3)


def test_explain_shows_the_confidence(trained_model, mixed, tmp_path):
    photo = next(mixed.glob("*.jpg"))
    ray_caption.explain(photo, tmp_path / "page.html", model=trained_model)
    shown = (tmp_path / "page.html").read_text().partition("Confidence: ")[2][:4]
    assert float(shown) == pytest.approx(ray_caption.Captioner(trained_model).caption(photo).confidence, abs=0.011)


def test_an_output_keeps_its_cut_and_a_new_cut_redoes_nothing(trained_model, mixed, tmp_path):
    local.caption(mixed, tmp_path / "out", model=trained_model, limit=9)
    assert local.caption(mixed, tmp_path / "out", limit=9, min_confidence=1).planned == 0
    assert local.caption(mixed, tmp_path / "out").doubtful == 35
    assert ray_caption.status(tmp_path / "out")["doubtful"] == 44


def test_a_lists_own_confidence_column_is_kept_beside_ours(trained_model, mixed, tmp_path):
    (tmp_path / "list.csv").write_text("path,Confidence\nmixed/1000.jpg,high\nmixed/0-grey.png,low\n")
    assert local.caption(tmp_path / "list.csv", tmp_path / "out", model=trained_model, limit=1).doubtful == 0
    assert local.caption(tmp_path / "list.csv", tmp_path / "out").doubtful == 1
    rows = pd.read_parquet(tmp_path / "out")
    assert list(rows.Confidence) == ["high", "low"] and list(rows.caption_confidence > 0.5) == [True, False]


def test_the_regression_recovers_known_odds_and_survives_equal_labels():
    random = torch.Generator().manual_seed(0)
    signals = torch.randn(20_000, 2, generator=random) * torch.tensor([0.1, 5]) + 3
    labels = torch.bernoulli(torch.sigmoid(10 * signals[:, 0] - 29), generator=random)
    weights, bias = _logistic_regression(signals, labels)
    assert [*weights.tolist(), bias.item() / 29] == pytest.approx([10, 0, -1], rel=0.05, abs=0.02)
    weights, bias = _logistic_regression(torch.ones(5, 2), torch.ones(5))
    assert 0.7 < torch.sigmoid(weights.sum() + bias) < 0.9


def test_rank_correlation_agrees_with_pandas_on_ties():
    first, second = np.random.default_rng(0).integers(0, 5, (2, 40)).astype(float)
    assert rank_correlation(first, second) == pytest.approx(pd.Series(first).rank().corr(pd.Series(second).rank()))
    assert rank_correlation(first, 0 * second) == 0


def test_more_epochs_fit_it_again(train, work):
    first = (work / train(epochs=1, learning_rate=0.02).model / "confidence.safetensors").read_bytes()
    again = train(epochs=6, learning_rate=0.02)
    assert again.best_epoch > 1 and (work / again.model / "confidence.safetensors").read_bytes() != first


def test_without_validation_images_it_is_null_and_the_card_says_so(tmp_path, work, tiny_model, caplog):
    ray_caption.prepare(write_dataset(tmp_path / "data", 8, 0), work, min_count=1)
    local.extract(work, model=tiny_model)
    model = work / local.train(work, model=SIZES, epochs=1).model
    assert "will have no confidence" in caplog.text and "no validation images" in (model / "README.md").read_text()
    assert local.caption(tmp_path / "data/photos", tmp_path / "out", model=model).doubtful == 0
    assert pd.read_parquet(tmp_path / "out").confidence.isna().all()


def test_a_card_names_data_scores_ancestors_and_inherited_terms(trained_model, tmp_path, work):
    start = shutil.copytree(trained_model, tmp_path / "start")
    described = json.loads((start / "model.json").read_text())
    assert described["datasets"] == {"scenes": 240}
    (start / "model.json").write_text(json.dumps(described | {"datasets": {"flickr8k": 240}}))
    ray_caption.prepare(write_dataset(tmp_path / "data", 24, 5), work, min_count=1)
    local.extract(work, model=start)
    child = local.train(work, start_from=start, epochs=1)
    grandchild = local.train(work, start_from=child.model, epochs=1, name="again")
    card = work / grandchild.model / "README.md"
    for fact in (
        "24 from `scenes`",
        f"5 validation images is {grandchild.validation_cider:.3f}",
        f"It started from `{child.model}`",
        f"Its topic extractor is that of `{start}`",
        "The inherited data `flickr8k`: Flickr8k",
        "The data `scenes`: ray-caption does not know its terms",
    ):
        assert fact in card.read_text()
    card.write_text(card.read_text() + "Our own notes.")
    local.train(work, start_from=child.model, epochs=1, name="again")
    assert card.read_text().endswith("Our own notes.")
