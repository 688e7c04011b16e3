"""`search`, with a tiny SigLIP whose weights are random, and then with the real one."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import torch
from PIL import Image

import ray_caption
from ray_caption import InputError, TemporaryError, search
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.caption_output import open_output
from ray_caption.retrieval import index as index_module
from ray_caption.retrieval.index import Index, open_index
from ray_caption.retrieval.ranking import by_vector
from ray_caption.storage.tables import list_column
from tests.support import local
from tests.support.names import write_naming_model, write_siglip
from tests.support.scenes import scene_bytes, write_photos


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return write_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def model(tmp_path_factory, siglip):
    return write_naming_model(tmp_path_factory.mktemp("namer"), fetch_backbone(str(siglip)).spec)


@pytest.fixture(scope="module")
def captioned(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("captioned")
    write_photos(folder / "photos", range(12))
    (folder / "photos/bad.jpg").touch()
    local.caption(folder / "photos", folder / "out", model=model, embeddings=True, precision="float32")
    return folder


@pytest.fixture
def out(captioned, tmp_path):
    return shutil.copytree(captioned / "out", tmp_path / "out")


def names(matches):
    return [Path(match["uri"]).stem for match in matches]


def edit_recipe(out, **fields):
    path = out / "_captions.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def correct(out, captions):
    table = out.parent / "corrections.csv"
    pd.DataFrame({"file_name": captions.keys(), "caption": captions.values()}).to_csv(table, index=False)
    ray_caption.correct(out, table)


def test_scores_are_the_cosines_that_transformers_gives(out, siglip):
    from tokenizers import Tokenizer
    from transformers import SiglipModel

    matches = search(out, "Xyz", top=100)
    pixels = np.stack([Image.open(match["uri"]).resize((32, 32), Image.Resampling.BILINEAR) for match in matches])
    ids = Tokenizer.from_file(str(siglip / "tokenizer.json")).encode("xyz").ids
    with torch.no_grad():
        found = SiglipModel.from_pretrained(siglip)(
            torch.tensor([ids + [1] * (48 - len(ids))]), torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        )
    scores = [match["score"] for match in matches]
    assert len(scores) == 12 and scores == sorted(scores, reverse=True) and scores[0] - scores[-1] > 0.1
    assert scores == pytest.approx((found.image_embeds @ found.text_embeds[0]).tolist(), abs=0.01)
    assert search(out, "xyz", top=3) == matches[:3]


@pytest.mark.parametrize("has_text_encoder", [True, False])
def test_a_photo_finds_its_copy(has_text_encoder, model, tiny_model, captioned, tmp_path):
    chosen = model if has_text_encoder else tiny_model
    local.caption(captioned / "photos", tmp_path / "out", model=chosen, embeddings=True, precision="float32")
    (tmp_path / "query.jpg").write_bytes(scene_bytes(7))
    best, second = search(tmp_path / "out", like=tmp_path / "query.jpg", top=2)
    assert names([best]) == ["7"] and best["score"] == pytest.approx(1, abs=0.01) and second["score"] < best["score"]


def test_without_embeddings_it_searches_the_words_and_says_so(out, caplog):
    edit_recipe(out, embeddings=False)
    correct(out, {"1.jpg": "Two dogs at Café Zoë", "2.jpg": "A dog asleep", "3.jpg": 'A NEAR "miss" OR not'})
    with caplog.at_level("INFO", "ray_caption"):
        assert names(search(out, "a dog in the cafe")) == ["1", "2"]
    assert "--set embeddings=true --upgrade" in caplog.text
    assert names(search(out, 'NEAR("miss" \0 \udcff OR* caption:')) == ["3"]
    assert search(out, "zebra") == search(out, "?!") == []
    with pytest.raises(InputError, match="has none.*embeddings=true"):
        search(out, like="photo.jpg")


def test_a_likely_keyword_is_searched_and_an_unlikely_one_is_not(out):
    edit_recipe(out, embeddings=False)
    table, _ = open_output(out)
    (rows,) = (part.to_pylist() for part in table.read())
    for row in rows:
        scores = {"4": [0.9, 0.1], "5": [0.2, 0.8]}.get(Path(row["uri"]).stem)
        row |= {"keywords": scores and ["marmot", "lupin"], "keyword_scores": scores}
    table.write_part(table.parts()[0], pa.Table.from_pylist(rows, table.schema))
    assert (names(search(out, "marmots")), names(search(out, "lupin"))) == (["4"], ["5"])


def test_a_persons_words_count_at_once_even_while_a_job_has_the_output(out):
    from ray_caption.storage import lock

    before = search(out, "rosa", top=100)
    with lock.hold(str(out)):
        correct(out, {f"{names(before)[5]}.jpg": "Rosa at home", "bad.jpg": "Rosa, torn"})
        after = {match["uri"]: match for match in search(out, "rosa", top=100)}
    assert after[before[5]["uri"]]["caption"] == "Rosa at home" and "bad" in names(after.values())
    assert after[before[5]["uri"]]["score"] == pytest.approx(before[5]["score"] + 0.2)


def test_a_persons_caption_of_an_unreadable_photo_is_found_at_once(out):
    from ray_caption.storage import lock

    assert "bad" not in names(search(out, "zanzibar", top=100))
    with lock.hold(str(out)):
        correct(out, {"bad.jpg": "Zanzibar"})
        assert "bad" in names(search(out, "zanzibar", top=100))


def test_the_index_may_be_deleted_under_a_living_process(out, cache):
    expected = search(out, "x")
    shutil.rmtree(cache)
    assert search(out, "x") == expected and list(cache.rglob("*.steps.npy"))


def test_the_index_follows_the_rows_and_reads_only_changed_parts(model, tmp_path, monkeypatch, cache):
    photos, out, read, add = tmp_path / "photos", tmp_path / "out", [], Index._add_part
    monkeypatch.setattr(Index, "_add_part", lambda *arguments: read.append(1) or add(*arguments))

    def indexed_after(**settings):
        local.caption(photos, out, model=model, embeddings=True, precision="float32", **settings)
        read.clear()
        index_module._load.cache_clear()  # As in a new process
        return sorted(names(search(out, "x"))), len(read)

    write_photos(photos, range(3))
    assert indexed_after() == (["0", "1", "2"], 1)
    assert indexed_after() == (["0", "1", "2"], 0)
    write_photos(photos, [3])
    assert indexed_after() == (["0", "1", "2", "3"], 1)
    (photos / "1.jpg").unlink()
    assert indexed_after(prune=True) == (["0", "2", "3"], 1)
    (photos / "0.jpg").write_bytes(scene_bytes(3))
    indexed_after()
    assert sorted(names(search(out, like=photos / "3.jpg", top=2))) == ["0", "3"]
    assert len(list(cache.rglob("*.steps.npy"))) == len(list(out.glob("*.parquet")))


def test_earlier_vectors_are_kept_and_never_meet_new_ones(model, tmp_path, monkeypatch, caplog):
    from ray_caption.artifacts.backbone_files import BackboneSpec

    photos, out = tmp_path / "photos", tmp_path / "out"
    write_photos(photos, range(4))
    with monkeypatch.context() as patch:
        patch.setattr(BackboneSpec, "has_text_encoder", False)
        local.caption(photos, out, model=model, embeddings=True)
    recipe = json.loads((out / "_captions.json").read_text())
    del recipe["embedding_kind"]
    (out / "_captions.json").write_text(json.dumps(recipe | {"format_version": 1}))
    write_photos(photos, [4])
    assert local.caption(photos, out, model=model, embeddings=True, upgrade=True).planned == 1
    assert set(pd.read_parquet(out).embedding.map(len)) == {64}
    with caplog.at_level("INFO", "ray_caption"):
        assert search(out, "zebra") == [] and "fit no text" in caplog.text
    assert names(search(out, like=photos / "2.jpg"))[0] == "2"

    local.caption(photos, out, model=model, beam_size=1, upgrade=True, limit=2)
    assert sorted(pd.read_parquet(out).embedding.map(len)) == [32, 32, 64, 64, 64]
    assert sorted(names(search(out, "zebra"))) == sorted(names(search(out, like=photos / "2.jpg"))) == ["0", "1"]
    assert "3 rows without a current embedding" in caplog.text


def test_a_large_outputs_shortlist_has_the_best_rows(out, monkeypatch, cache):
    monkeypatch.setattr(index_module, "_MOST_SCANNED", 1000)
    table, _ = open_output(out)
    (rows,) = table.read()
    Path(table.parts()[0]).unlink()
    random = np.random.default_rng(0)
    vectors = random.standard_normal((9000, 32), np.float32) + 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    template = rows.filter(rows["error"].is_null()).take([0] * 3000)
    for number, own in enumerate(np.split(vectors, 3)):
        columns = {"uri": [f"/{3000 * number + row}.jpg" for row in range(3000)]}
        columns["embedding"] = list_column(pa.array(own.ravel()), 32)
        part = pa.table({name: columns.get(name, template[name]) for name in template.column_names})
        table.write_part(table.part_path(rows["run_id"][0].as_py(), number), part)
        with open_index(out) as index:
            assert index.shortlist
            queries = random.standard_normal((20, 32), np.float32)
            found = [set(map(int, names(by_vector(index, query, 10)))) for query in queries]
        best = np.argsort(-queries @ vectors[: 3000 * (number + 1)].T)[:, :10]
        assert sum(len(own & set(exact)) for own, exact in zip(found, best, strict=True)) >= 190
    assert len(list(cache.rglob("*.codebook.npy"))) == 1


def test_an_output_may_have_more_parts_than_the_process_may_open_files(out):
    table, _ = open_output(out)
    (rows,) = table.read()
    row = rows.filter(rows["error"].is_null())[:1]
    for number in range(1, 61):
        part = row.set_column(0, "uri", pa.array([f"/{number}.jpg"]))
        table.write_part(table.part_path(rows["run_id"][0].as_py(), number), part)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        assert len(search(out, "x", top=100)) == 12 + 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("pattern", ["*.sqlite", "*.steps.npy"])
def test_a_damaged_index_is_built_anew(out, cache, pattern):
    expected = search(out, "x")
    index_module._load.cache_clear()
    next(cache.rglob(pattern)).write_bytes(b"damaged" * 100)
    with pytest.raises(TemporaryError, match="Search again"):
        search(out, "x")
    assert search(out, "x") == expected


def test_threads_share_an_output_on_s3_and_write_nothing_there(out, bucket):
    from ray_caption.storage import files

    paths = sorted(f"{bucket}/out/{path.relative_to(out)}" for path in out.rglob("*") if path.is_file())
    for path in paths:
        files.write_bytes(path, (out / path.removeprefix(f"{bucket}/out/")).read_bytes())
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: search(f"{bucket}/out", "x"), range(3))) == [search(out, "x")] * 3
    assert sorted(info.path for info in files.walk(bucket)) == paths


def test_the_page_shows_text_as_text_and_spares_other_files(out, tmp_path):
    correct(out, {"1.jpg": "<script>one</script>", "bad.jpg": "<b> torn"})
    page = tmp_path / "found.html"
    for _ in range(2):
        search(out, "<b>", top=20, page=page)
    html = page.read_text()
    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;one" in html
    assert (html.count("<img "), html.count("cannot be read now")) == (12, 1)
    page.write_text("mine")
    with pytest.raises(InputError, match="overwrite=True"):
        search(out, "x", page=page)
    assert page.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a text"),
        ({"text": " \n"}, "either a text"),
        ({"text": "x", "like": "a.jpg"}, "either a text"),
        ({"text": "x", "top": 0}, "1 or more"),
        ({"text": "long " * 20}, "Shorten it"),
        ({"like": "missing.jpg"}, "missing.jpg: Cannot read it"),
        ({"text": "x", "page": "out/page.html"}, "inside the output"),
        ({"text": "x", "output": "."}, "not a caption output"),
    ],
)
def test_a_mistake_is_named(out, monkeypatch, arguments, message):
    monkeypatch.chdir(out.parent)
    with pytest.raises(InputError, match=message):
        search(**{"output": out} | arguments)


def test_the_starter_finds_photos_by_meaning(backbone_of, tmp_path):
    from skimage import data

    backbone_of("siglip-fast")
    (tmp_path / "photos").mkdir()
    queries = {"chelsea": "a furry pet", "coffee": "something hot to drink", "rocket": "a launch pad at dusk"}
    for name in queries:
        Image.fromarray(getattr(data, name)()).save(tmp_path / f"photos/{name}.png")
    local.caption(tmp_path / "photos", tmp_path / "out", embeddings=True, precision="float32")
    assert [names(search(tmp_path / "out", text))[0] for text in queries.values()] == list(queries)
