"""`duplicates`, on scikit-image's photos and on drawn product shots."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from skimage import data

from ray_caption import InputError, duplicates
from ray_caption.retrieval import copies, neighbours
from ray_caption.retrieval.comparing import SIDE, are_copies, thumbnails
from ray_caption.retrieval.neighbours import near_pairs, unit
from tests.support import local
from tests.support.scenes import encode

EDITS = {
    "small": lambda image: ImageOps.scale(image, 0.3),
    "cropped": lambda image: ImageOps.crop(image, (30, 5, 10, 20)),
    "bright": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "grey": lambda image: image.convert("L"),
    "mirrored": ImageOps.mirror,
    "framed": lambda image: ImageOps.expand(image, 15, "white"),
}


def photo(name):
    return Image.fromarray(getattr(data, name)()).convert("RGB")


def shirt(colour, motif=None):
    image = Image.new("RGB", (300, 300), "white")
    outline = [(100, 40), (200, 40), (270, 100), (240, 130), (215, 110), (215, 270), (85, 270), (85, 110), (60, 130)]
    ImageDraw.Draw(image).polygon([*outline, (30, 100)], colour)
    if motif:
        image.paste(photo(motif).convert("L").resize((90, 90)), (105, 100))
    return image


def page(seed):
    image, random = Image.new("RGB", (600, 800), "white"), np.random.default_rng(seed)
    for top in range(50, 750, 24):
        words = ("".join(random.choice(list("etaoinshrdlu"), random.integers(2, 9))) for _ in range(11))
        ImageDraw.Draw(image).text((50, top), " ".join(words)[:60], "black", font_size=17)
    return image


def compare(*images):
    return are_copies(*thumbnails(np.stack([image.convert("RGB").resize((SIDE, SIDE)) for image in images])))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_a_copy_in_either_order(edit):
    for original in map(photo, ("astronaut", "chelsea", "coffee")):
        assert compare(original, EDITS[edit](original)) and compare(EDITS[edit](original), original)


@pytest.mark.parametrize(
    ("one", "other"),
    [("red", "blue"), ("red", "black"), ("navy", "lightblue"), ("black", "grey"), ("red", "orange"), ("navy", "black")],
)
def test_a_product_in_another_colour_is_not(one, other):
    assert compare(shirt(one), EDITS["small"](shirt(one))) and not compare(shirt(one), shirt(other))


def test_look_alikes_are_not():
    assert not compare(shirt("red", "camera"), shirt("red", "coins"))
    assert not compare(page(0), page(1)) and compare(page(0), ImageOps.scale(page(0), 0.5))
    white, black = (Image.new("RGB", (9, 9), colour) for colour in ("white", "black"))
    assert compare(white, white) and not compare(white, black) and not compare(white, page(0))


@pytest.fixture(scope="module")
def collection(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("collection")
    images = {name: photo(name) for name in ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")}
    images |= {"chelsea-small": EDITS["small"](images["chelsea"]), "chelsea-bright": EDITS["bright"](images["chelsea"])}
    images |= {"=coffee": images["coffee"], "red": shirt("red"), "blue": shirt("blue")}
    (folder / "photos").mkdir()
    for name, image in images.items():
        (folder / f"photos/{name}.jpg").write_bytes(encode(image, quality=40 if "=" in name else 90))
    (folder / "photos/bad.jpg").touch()
    for name, embeddings in (("plain", False), ("embedded", True)):
        local.caption(folder / "photos", folder / name, model=tiny_model, embeddings=embeddings)
    return folder


def groups(rows):
    table = pd.DataFrame(rows, columns=["group", "uri"])
    return {group: {Path(uri).stem for uri in uris} for group, uris in table.groupby("group").uri}


GROUPS = {1: {"=coffee", "coffee"}, 2: {"chelsea", "chelsea-small", "chelsea-bright"}}
READERS = {"csv": pd.read_csv, "parquet": pd.read_parquet, "jsonl": lambda path: pd.read_json(path, lines=True)}


@pytest.mark.parametrize(("output", "format"), [("plain", "csv"), ("embedded", "parquet"), ("plain", "jsonl")])
def test_the_table_has_the_groups(collection, tmp_path, output, format):
    rows = duplicates(collection / output, tmp_path / f"copies.{format}")
    assert groups(rows) == GROUPS and READERS[format](tmp_path / f"copies.{format}").to_dict("records") == rows
    assert len(list((collection / "photos").iterdir())) == 12


def test_in_a_large_output_only_photos_with_a_near_embedding_are_read(collection, monkeypatch):
    read, real = [], copies.as_items
    monkeypatch.setattr(copies, "_LEAST_FOR_EMBEDDINGS", 0)
    monkeypatch.setattr(copies, "as_items", lambda uris: read.extend(uris) or real(uris))
    assert groups(duplicates(collection / "embedded")) == GROUPS and len(read) == len(set(read)) < 11


def test_photos_that_are_gone_are_not_each_others_copies(collection, caption, tmp_path, caplog):
    photos = shutil.copytree(collection / "photos", tmp_path / "photos")
    caption(photos, tmp_path / "out", embeddings=True)
    for name in GROUPS[1]:
        (photos / f"{name}.jpg").unlink()
    assert groups(duplicates(tmp_path / "out")) == {1: GROUPS[2]} and "left out 2 photos" in caplog.text
    shutil.rmtree(photos)
    with pytest.raises(InputError, match="no photo can be read"):
        duplicates(tmp_path / "out")


def test_a_table_that_was_edited_is_kept(collection, tmp_path):
    table = tmp_path / "copies.csv"
    for _ in range(2):
        duplicates(collection / "plain", table)
    table.write_text(table.read_text() + "keep,this\n")
    with pytest.raises(InputError, match="has changed"):
        duplicates(collection / "plain", table)
    with pytest.raises(InputError, match="must end in"):
        duplicates(collection / "plain", tmp_path / "copies.xlsx")


def test_near_pairs_are_found_with_comparisons_that_grow_as_the_rows_do(monkeypatch):
    random, work, largest = np.random.default_rng(0), [], neighbours._largest
    monkeypatch.setattr(
        neighbours, "_largest", lambda values, count: work.append(values.size) or largest(values, count)
    )
    totals = []
    for rows in (4000, 16_000):
        vectors = unit(random.standard_normal((rows, 64), np.float32))
        vectors[-200:] = unit(vectors[:200] + 0.03 * random.standard_normal((200, 64), np.float32))
        work.clear()
        pairs = near_pairs(vectors, 0.9)
        assert len(pairs) >= 190 and set(pairs[:, 1] - pairs[:, 0]) == {rows - 200}
        totals.append(sum(work))
    assert totals[1] < 4.4 * totals[0]


def test_thousands_of_equal_photos_make_one_group(monkeypatch):
    monkeypatch.setattr(copies, "are_copies", lambda one, other: True)
    pairs = near_pairs(unit(np.ones((4000, 8), np.float32)), 0.9)
    assert len(pairs) <= 4 * 4000 and list(map(len, copies._groups(np.zeros(4000), pairs))) == [4000]
