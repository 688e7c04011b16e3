"""A model that copies names, from `topics` to `caption`. Colours stand for things, and mean vectors for their texts."""

import itertools
import json
import random
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.name_list import BUNDLED_NAMES, SCORING_FILE, Name, NameList, Scoring
from ray_caption.captioners.encoding import grid_encoder
from ray_caption.models.backbone import Backbone
from ray_caption.models.copying import SlotOdds, WithSlotOdds
from ray_caption.models.decoders.interface import Step
from ray_caption.stages import topics
from tests.support import local
from tests.support.tiny import SIZES

UNSEEN = {"orchid": (220, 20, 220), "sea turtle": (20, 220, 220)}
LEARNED = dict(
    zip(
        ["iris", "frog", "fern", "moss", "kelp", "plum", "fig", "lime", "pear", "cherry", "lemon", "rose"],
        itertools.product((20, 220), (60, 180), (20, 120, 200)),
        strict=True,
    )
)
NON_PHOTO = {"invoice": (250, 250, 250)}
COLOURS = LEARNED | UNSEEN | NON_PHOTO


def paint(path, name, seed=0):
    chance = random.Random(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 32), tuple(value + chance.randint(-5, 5) for value in COLOURS[name])).save(path)
    return str(path)


def write_transformer(folder):
    arguments = {
        "img_size": 32,
        "embed_dim": 48,
        "depth": 1,
        "num_heads": 2,
        "class_token": False,
        "global_pool": "map",
    }
    torch.manual_seed(0)
    folder.mkdir()
    network = timm.create_model("vit_tiny_patch16_224", **arguments)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return fetch_backbone(str(folder))


def colour_names(source):
    pixels = torch.tensor(list(COLOURS.values()), dtype=torch.uint8)[:, None, None].expand(-1, 32, 32, -1)
    rows = [Name(name=name, plural=f"{name}s", kind="non-photo" if name in NON_PHOTO else "thing") for name in COLOURS]
    scoring = Scoring.load(str(BUNDLED_NAMES / SCORING_FILE))
    return NameList.of(source.spec.sha256, rows, Backbone(source)(pixels).pooled.numpy(), scoring)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("copying"), list(LEARNED) * 6
    source = write_transformer(folder / "backbone")
    rows = [
        (paint(folder / f"train/{number}.png", name, number), f"{'An' if name == 'iris' else 'A'} {name} on the table.")
        for number, name in enumerate(names)
    ]
    pd.DataFrame(rows, columns=["file_name", "caption"]).to_csv(folder / "captions.csv", index=False)
    for name in COLOURS:
        paint(folder / f"new/{name}.png", name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            grid_encoder,
            "compile_backbone",
            lambda source, *_: grid_encoder.torch_encoder(source, torch.device("cpu"), torch.float32),
        )
        ray_caption.prepare(folder / "captions.csv", folder / "work", min_count=1, val_share=0.2)
        local.extract(folder / "work", backbone=folder / "backbone")
        with mock.patch.object(topics, "names_for", lambda spec: colour_names(source)):
            local.topics(folder / "work", source="names")
        yield folder


def train_in(folder, name, model=SIZES, **settings):
    settings = {"epochs": 12, "patience": 12, "batch_size": 8, "learning_rate": 0.02, "precision": "float32"} | settings
    return local.train(folder / "work", name=name, model=model, **settings).model


@pytest.fixture(scope="module")
def model(folder):
    return train_in(folder, "default")


def captions(folder, output, **settings):
    local.caption(folder / "new", output, **settings)
    return local.rows_by_name(output)


@pytest.mark.parametrize("decoder", ["simnet", "attfcn"])
def test_it_writes_names_that_no_training_caption_has(folder, tmp_path, decoder):
    trained = train_in(folder, decoder, SIZES | {"decoder": decoder})
    assert not {"orchid", "turtle"} & set(load_model(trained).description.vocabulary)
    rows = captions(folder, tmp_path / "out", model=trained)
    assert {name: row["caption"] for name, row in rows.items() if name in ("frog", "iris", *UNSEEN)} == {
        "frog": "a frog on the table",
        "iris": "an iris on the table",
        "orchid": "an orchid on the table",
        "sea turtle": "a sea turtle on the table",
    }
    assert all(row["topics"][0] == name for name, row in rows.items())


@pytest.mark.parametrize("settings", [{}, {"sample": True, "alternatives": 2}, {"max_words": 1}])
def test_a_non_photo_is_called_by_its_kind(folder, model, tmp_path, settings):
    row = captions(folder, tmp_path / "out", model=model, **settings)["invoice"]
    assert (row["caption"], row["alternatives"]) == ("an invoice", [])


def test_validation_and_caption_write_the_same(folder, model, tmp_path):
    analysed = ray_caption.analyse(folder / "work").captions
    local.caption(folder / "work/corpus.parquet", tmp_path / "out", model=model, split="val")
    rows = pd.read_parquet(tmp_path / "out")
    assert dict(zip(rows.image_id, rows.caption, strict=True)) == analysed and len(set(analysed.values())) > 2


def test_a_run_that_starts_from_it_keeps_copying_through_every_phase(folder, model, tmp_path):
    local.topics(folder / "work")  # These have no names of their own.
    try:
        later = {"fine_tune_epochs": 1, "self_critical_epochs": 1}
        train_in(folder, "further", {}, start_from=model, epochs=1, learning_rate=1e-4, **later)
    finally:
        local.topics(folder / "work", source="names")
    for run in (folder / "work/runs").glob("further*"):
        rows = captions(folder, tmp_path / run.name, model=run / "model")
        assert rows["orchid"]["caption"] == "an orchid on the table"


def test_explain_shows_a_copied_name_as_one_word(folder, model, tmp_path):
    ray_caption.explain(folder / "new/sea turtle.png", tmp_path / "page.html", model=model)
    page = (tmp_path / "page.html").read_text()
    assert ">sea turtle</label>" in page and "<th>sea turtle</th>" in page and "Confidence: " in page


def test_a_model_without_its_names_is_refused(model, tmp_path):
    shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("names.*"))
    with pytest.raises(InputError, match="names.safetensors is missing"):
        load_model(str(tmp_path / "copy"))


def test_names_need_a_backbone_with_a_text_encoder(work, tiny_model, photos, tmp_path):
    with pytest.raises(InputError, match="has no text encoder"):
        local.topics(work, source="names")
    (tmp_path / "names.txt").write_text("kite")
    with pytest.raises(InputError, match="has no text encoder"):
        local.caption(photos, tmp_path / "out", model=tiny_model, names=tmp_path / "names.txt")


def test_a_slot_takes_its_words_probability_and_its_bonus():
    class Fixed:
        def step(self, encoded, state, words):
            return Step(torch.tensor([[0, 0.4, 0.1, 0.1, 0.2, 0.2]]).repeat(2, 1).log(), state, {})

    odds = SlotOdds(torch.tensor([np.log(2), -np.inf], dtype=torch.float32), torch.tensor([[4, 0], [0, 0]]))
    decoder, state, chances = WithSlotOdds(Fixed(), torch.tensor([2, 3])), (torch.zeros(2, dtype=torch.bool),), []
    for word in (1, 3, 5):
        scores, state, _ = decoder.step((None, odds), state, torch.tensor([word, 1]))
        chances.append(scores.exp())
    assert chances[0][0].tolist() == pytest.approx(np.array([0, 0.4, 0.6, 0.2, 0, 0.2]) / 1.4)
    assert chances[0][1].tolist() == pytest.approx([0, 0.4, 0, 0, 0.2, 0.2]), "an image without a name has no slot"
    assert chances[2][0].tolist() == pytest.approx([0, 0.4, 0, 0, 0, 0.2]), "a name comes once"
