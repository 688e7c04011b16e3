"""Every kind of input, and every kind of bad file."""

import os
import tarfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from ray_caption import InputError, RayCaptionError
from ray_caption.batch import indexes
from ray_caption.sources.uris import parse_uri
from tests.support.scenes import draw_scene, encode, scene_bytes, write_photos
from tests.support.shards import write_tar


@pytest.fixture
def rows(caption, tmp_path):
    """Captions the input, and returns the output by `uri`."""

    def run(input, **settings):
        run.last = caption(input, tmp_path / "out", **settings)
        return pd.read_parquet(tmp_path / "out").set_index("uri")

    return run


@pytest.fixture
def scores(caption, tmp_path_factory):
    """The score of each scene as a plain file, which tells which image a row was made from."""
    folder = tmp_path_factory.mktemp("plain")
    paths = write_photos(folder, range(6))
    caption(folder, folder / "out")
    found = pd.read_parquet(folder / "out").set_index("uri").score[list(paths)].tolist()
    assert len({round(score, 3) for score in found}) == 6
    return [pytest.approx(score, abs=1e-4) for score in found]


def test_odd_names_lead_back_to_their_files(rows, tmp_path):
    names = ["IMG.JPG", "a.jpeg", "a b#1%20?[1].jpg", "é猫.jpg", "x::y.jpg", os.fsdecode(b"\xff\xfe.jpg"), "a\nb.jpg"]
    folder = tmp_path / "[2024] photos"
    folder.mkdir()
    for name in names:
        (folder / name).write_bytes(scene_bytes(0))
    (folder / "png.jpg").write_bytes(encode(draw_scene(0)[0], "PNG"))
    for name in ["Thumbs.db", ".DS_Store", "._a.jpg", "notes.txt", "a.zip"]:
        (folder / name).write_text("x")
    table = rows(folder)
    assert {parse_uri(uri).path for uri in table.index} == {str(folder / name) for name in [*names, "png.jpg"]}
    assert table.error.isna().all()
    assert rows.last.skipped == 5


def test_bad_files_cost_only_their_own_rows(rows, executor, tmp_path, scores):
    folder = tmp_path / "photos"
    write_photos(folder, range(6))
    (folder / "1half.jpg").write_bytes(scene_bytes(0)[:-150])
    (folder / "2empty.jpg").touch()
    (folder / "3page.jpg").write_text("<!DOCTYPE html><h1>404</h1>")
    (folder / "4huge.jpg").write_bytes(encode(Image.new("L", (2000, 2000))))
    (folder / "4late.jpg").write_bytes(scene_bytes(0))

    def delete_after_listing(blocks):
        (folder / "4late.jpg").unlink()
        return blocks

    executor.tamper = delete_after_listing
    table = rows(folder, max_pixels=10**6).rename(index=os.path.basename)
    assert table.error_kind.dropna().to_dict() == {
        **dict.fromkeys(["1half.jpg", "2empty.jpg", "3page.jpg"], "corrupt"),
        "4huge.jpg": "too_large",
        "4late.jpg": "missing",
    }
    for name, cause in {"1half.jpg": "truncated", "2empty.jpg": "empty", "3page.jpg": "HTML"}.items():
        assert cause in table.error[name]
    assert (table.caption.isna() == table.error.notna()).all()
    assert [table.score[f"{number}.jpg"] for number in range(6)] == scores


def test_nothing_readable_is_a_failure(rows, tmp_path):
    (tmp_path / "a.jpg").touch()
    with pytest.raises(RayCaptionError, match="No image could be read.*empty"):
        rows(tmp_path / "a.jpg")
    with pytest.raises(RayCaptionError, match="No image could be read.*retry_failed=True"):
        rows(tmp_path / "a.jpg")


def test_a_decoder_that_crashes_or_hangs_costs_one_row(rows, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import ctypes, os, resource, PIL.Image\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "def open(file, real=PIL.Image.open, **options):\n"
        "    if file.getvalue() == b'crash': ctypes.string_at(0)\n"
        "    if file.getvalue() == b'hang': ctypes.PyDLL(None).sleep(100)\n"
        "    return real(file, **options)\n"
        "PIL.Image.open = open\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    write_photos(tmp_path / "photos", range(4))
    (tmp_path / "photos/1crash.jpg").write_text("crash")
    (tmp_path / "photos/2hang.jpg").write_text("hang")
    table = rows(tmp_path / "photos", decode_seconds=2.01).rename(index=os.path.basename)
    assert table.error_kind.dropna().to_dict() == {"1crash.jpg": "decoder_crashed", "2hang.jpg": "decoder_timeout"}
    assert table.caption.count() == 4


def test_link_loops_end_and_broken_links_are_reported(rows, tmp_path, caplog):
    folder = tmp_path / "photos"
    expected = write_photos(folder / "real", range(2)) | write_photos(tmp_path / "elsewhere", [0])
    for name, target in {
        "a": folder / "real",
        "real/up": folder,
        "more": tmp_path / "elsewhere",
        "x.jpg": "x.jpg",
    }.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.jpg")
    with pytest.raises(RayCaptionError, match="The rest is done"):
        rows([folder, folder / "more"])
    assert sorted(rows([folder, folder / "more"], exclude="x.jpg").index) == sorted(expected)
    assert rows.last.planned == 0
    assert f"could not read {folder}/x.jpg" in caplog.text


@pytest.mark.parametrize(("pattern", "count"), [("*.jpg", 3), ("**/*.jpg", 6), ("*/[01].jpg", 2), ("**/[!0].jpg", 4)])
def test_globs(rows, tmp_path, monkeypatch, pattern, count):
    write_photos(tmp_path / "shoot [2024]", range(3))
    write_photos(tmp_path / "shoot [2024]/inner", range(3))
    monkeypatch.chdir(tmp_path / "shoot [2024]")
    assert len(rows(pattern)) == count


def test_a_hard_link_in_a_shard_is_an_image(rows, tmp_path, scores):
    write_photos(tmp_path / "photos", [0])
    os.link(tmp_path / "photos/0.jpg", tmp_path / "photos/again.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        shard.add(tmp_path / "photos", "photos")
    assert rows(tmp_path / "a.tar").score.tolist() == [scores[0], scores[0]]


def test_categories_of_two_lists_fit_in_one_part(rows, tmp_path):
    paths = list(write_photos(tmp_path / "photos", range(200)))
    for name, half in {"a": paths[:100], "b": paths[100:]}.items():
        pd.DataFrame({"uri": half, "label": pd.Categorical(half)}).to_parquet(tmp_path / f"{name}.parquet")
    assert rows([tmp_path / "a.parquet", tmp_path / "b.parquet"]).label.to_dict() == {path: path for path in paths}


def test_tar_shards_as_img2dataset_writes_them(rows, tmp_path, scores, monkeypatch):
    folder = tmp_path / "shards"
    folder.mkdir()
    names = ["0.jpg", "1.jpg", "in/a b::%.jpg"]
    members = [member for n, name in enumerate(names) for member in [(name, scene_bytes(n)), (f"{n}.json", b"{}")]]
    write_tar(folder / "00000.tar", members)
    pq.write_table(pa.table({"url": ["https://photos.invalid/a.jpg"]}), folder / "00000.parquet")
    table = rows(folder)
    assert {parse_uri(uri).member: score for uri, score in table.score.items()} == dict(
        zip(names, scores, strict=False)
    )
    assert f"tar://0.jpg::{folder}/00000.tar" in table.index

    write_tar(folder / "00000.tar", [("new.jpg", scene_bytes(4)), ("0.jpg", scene_bytes(3)), *members[1:]])
    assert rows(folder).score[f"tar://0.jpg::{folder}/00000.tar"] == scores[3]
    assert rows.last.planned == 2
    monkeypatch.setattr(indexes, "index_container", None)  # An unchanged shard is not read again.
    assert len(rows(folder)) == 4


@pytest.mark.parametrize("length", [100, 600], ids=["in a header", "in an image"])
def test_a_cut_shard_gives_what_it_has_and_says_so(rows, tmp_path, caplog, length):
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.jpg", scene_bytes(n)) for n in range(6)])
    with tarfile.open(shard) as opened:
        cut = opened.getmembers()[3].offset + length
    shard.write_bytes(shard.read_bytes()[:cut])
    with pytest.raises(RayCaptionError, match="The rest is done"):
        rows(shard)
    assert pd.read_parquet(tmp_path / "out").caption.count() == 3
    assert f"could not read {shard}" in caplog.text


def test_parquet_with_image_bytes(rows, tmp_path, scores):
    images = [{"bytes": scene_bytes(n), "path": None} for n in range(6)]
    pq.write_table(pa.table({"label": range(7), "image": [*images, None]}), tmp_path / "hf.parquet", row_group_size=4)
    table = rows(tmp_path / "hf.parquet")
    assert [table.score[f"parquet://{n}::{tmp_path}/hf.parquet"] for n in range(6)] == scores
    assert table.error_kind.dropna().to_dict() == {f"parquet://6::{tmp_path}/hf.parquet": "corrupt"}


def test_a_text_list_of_any_uri(rows, tmp_path, scores):
    write_photos(tmp_path / "a b", range(3))
    write_tar(tmp_path / "s.tar", [("m.jpg", scene_bytes(3))])
    pq.write_table(pa.table({"jpg": [scene_bytes(5), scene_bytes(4)]}), tmp_path / "p.parquet", row_group_size=1)
    entries = ["a b/0.jpg", "", f"{tmp_path}/a b/1.jpg", (tmp_path / "a b/2.jpg").as_uri(), "./a b/0.jpg"]
    entries += ["tar://m.jpg::s.tar", "parquet://1::p.parquet", "parquet://0::p.parquet", "parquet://9::p.parquet"]
    entries += ["gone.jpg", "tar://gone.jpg::s.tar"]
    (tmp_path / "list.txt").write_text("\r\n".join(entries), "utf-8-sig")
    table = rows(tmp_path / "list.txt")
    uris = [f"{tmp_path}/a b/{number}.jpg" for number in range(3)]
    uris += [f"tar://m.jpg::{tmp_path}/s.tar", *(f"parquet://{row}::{tmp_path}/p.parquet" for row in (1, 0))]
    assert table.score.dropna().to_dict() == dict(zip(uris, scores, strict=True))
    assert table.error_kind.dropna().tolist() == ["missing"] * 3
    (tmp_path / "gone.jpg").write_bytes(scene_bytes(0))
    (tmp_path / "a b/1.jpg").write_bytes(scene_bytes(0))
    rows(tmp_path / "list.txt")
    assert rows.last.succeeded == 2


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('sku,path,note\n007,0.jpg,"café, ""x"""\n8,1.jpg,\n', "utf-8"),
        ('Catalogue\r\n\r\nsku;File Name;note;\r\n007;0.jpg;"café, ""x""";\r\n;;;\r\n8;1.jpg\r\n', "cp1252"),
        ('sku\tURI\tnote\n007\t0.jpg\t"café, ""x"""\n8\t1.jpg\t\n', "utf-16"),
    ],
)
def test_a_csv_list_carries_its_columns_as_text(rows, tmp_path, text, encoding):
    write_photos(tmp_path, range(2))
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    assert rows(tmp_path / "list.csv")[["sku", "note"]].T.to_dict("list") == {
        str(tmp_path / "0.jpg"): ["007", 'café, "x"'],
        str(tmp_path / "1.jpg"): ["8", ""],
    }


def test_a_parquet_list_keeps_its_types_across_reruns(rows, tmp_path):
    paths = list(write_photos(tmp_path / "photos", range(3)))
    pq.write_table(pa.table({"uri": paths[:2], "id": [7, 8], "tags": [["a"], []]}), tmp_path / "list.parquet")
    rows(tmp_path / "list.parquet")
    (tmp_path / "photos/0.jpg").write_bytes(scene_bytes(5))
    table = rows(tmp_path / "photos")
    assert rows.last.succeeded == 2
    assert table.id.dropna().to_dict() == {paths[0]: 7, paths[1]: 8}
    pq.write_table(pa.table({"uri": paths, "shelf": [1, 2, 3]}), tmp_path / "list.parquet")
    with pytest.raises(InputError, match="without the list's column shelf"):
        rows(tmp_path / "list.parquet")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "path,_url\na.jpg,x", "column named _url"),
        ("a.csv", "id,title\n1,x", "no column of images"),
        ("a.csv", "path,id,id\na.jpg,1,2", "two columns named id"),
        ("a.csv", "path,id\na,b.jpg,1", "line 2, has 3 cells"),
        ("a.txt", "ftp://host.invalid/a.jpg", "ftp:// paths are not supported"),
        ("a.txt", "\n", "No images"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.rar", "", "not an image"),
    ],
)
def test_bad_lists_are_refused_before_the_start(rows, executor, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        rows(tmp_path / name)
    assert executor.uris == []


def test_every_real_photo_is_captioned(rows, real_data):
    table = rows(real_data / "photos")
    assert len(table) == sum(path.is_file() and path.name != "LICENSE" for path in real_data.glob("photos/**/*"))
    assert table.error.dropna().to_dict() == {}
