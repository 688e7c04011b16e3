"""An export touches only what it wrote, and keeps doubtful captions out of what is shown without a confidence."""

import csv
import io
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import ray_caption
from ray_caption import InputError, RayCaptionError, export
from ray_caption.cli.results import show_captions
from ray_caption.exports import training_sets
from ray_caption.storage import files
from tests.support.deliveries import CAPTIONS, set_captions
from tests.support.scenes import draw_scene, scene_bytes, write_photos

SETS = ["webdataset", "huggingface"]
DOUBT = {"0.jpg": 0.9, "1.jpg": 0.2}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def has_caption(folder, name):
    return any(CAPTIONS[name].encode() in data for data in contents(folder).values())


@pytest.mark.parametrize("format", SETS)
def test_a_large_shrink_is_refused(caption, tmp_path, format):
    paths = list(write_photos(tmp_path / "many", range(14)))
    caption(tmp_path / "many", tmp_path / "all")
    export(tmp_path / "all", format, tmp_path / "set")
    before = contents(tmp_path / "set")
    for path in paths[1:]:
        os.remove(path)
    with pytest.raises(InputError, match="from 14 photos to 1"):
        export(tmp_path / "all", format, tmp_path / "set")
    with pytest.raises(InputError, match="Leave out `since`"):
        export(tmp_path / "all", format, tmp_path / "set", since=1)
    assert contents(tmp_path / "set") == before
    assert export(tmp_path / "all", format, tmp_path / "set", overwrite=True) == 1


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("format", SETS)
def test_only_our_own_files_leave_a_training_set(out, tmp_path, monkeypatch, format, has_record):
    monkeypatch.setattr(training_sets, "_SHARD_PHOTOS", 1)
    folder = tmp_path / "set"
    export(out, format, folder)
    if not has_record:
        (folder / ".ray-caption.json").write_text('{"format_version": 1, "teachers": ["the starter"]}')
    mine = {"000007.tar": b"mine", "ab/ab00000000000000.jpg": b"mine too"}
    for name, data in mine.items():
        files.write_bytes(str(folder / name), data)
    export(out, format, folder, search="woman")
    export(out, format, tmp_path / "fresh", search="woman")
    assert contents(folder) == contents(tmp_path / "fresh") | mine


def test_edited_metadata_is_not_replaced_unasked(out, tmp_path):
    export(out, "huggingface", tmp_path / "set")
    metadata = tmp_path / "set/metadata.jsonl"
    metadata.write_text(metadata.read_text().replace("a woman", "Granny"))
    with pytest.raises(InputError, match="has changed since it was exported"):
        export(out, "huggingface", tmp_path / "set")
    assert "Granny" in metadata.read_text()


@pytest.mark.parametrize("format", SETS)
@pytest.mark.parametrize(("module", "step"), [(training_sets, "_for_loaders"), (files, "move")])
def test_an_interrupted_export_loses_nothing(out, tmp_path, monkeypatch, format, module, step):
    monkeypatch.setattr(training_sets, "_SHARD_PHOTOS", 1)
    export(out, format, tmp_path / "set", search="on the")
    before, real, calls = contents(tmp_path / "set"), getattr(module, step), []

    def fail_later(*arguments):
        calls.append(1)
        if len(calls) > (2 if step == "_for_loaders" else 1):
            raise ConnectionError
        return real(*arguments)

    set_captions(out, {"1.jpg": "a newer caption"})
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(module, step, fail_later)
        export(out, format, tmp_path / "set")
    if step == "_for_loaders":
        assert contents(tmp_path / "set") == before
    for name in ("set", "fresh"):
        export(out, format, tmp_path / name, search="newer")
    assert contents(tmp_path / "set") == contents(tmp_path / "fresh")


def test_another_tools_coco_results_stay(out, tmp_path):
    theirs = '[\n{"image_id": 1, "caption": "a cat"},\n{"image_id": 2, "caption": "a dog"}\n]\n'
    (tmp_path / "results.json").write_text(theirs)
    with pytest.raises(InputError, match="not an earlier export"):
        export(out, "coco", tmp_path / "results.json")
    assert (tmp_path / "results.json").read_text() == theirs


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("format", ["csv", "jsonl", "coco"])
def test_a_table_is_replaced_until_someone_edits_it(out, tmp_path, format, has_record):
    path = tmp_path / "table"

    def export_again(**options):
        if not has_record:
            (tmp_path / ".table.ray-caption.json").unlink()
        export(out, format, path, **options)

    export(out, format, path, sentence_case=True)
    export_again()
    path.write_bytes(path.read_bytes().replace(b"a woman", b"Granny"))
    with pytest.raises(InputError, match="overwrite=True"):
        export_again()
    assert "Granny" in path.read_text()


def test_parquet_without_a_record_is_replaced_until_someone_edits_it(out, tmp_path):
    path, record = tmp_path / "a.parquet", tmp_path / ".a.parquet.ray-caption.json"
    for _ in range(2):
        export(out, dest=path)
        record.unlink()
    rows = pq.read_table(path)
    pq.write_table(rows.set_column(1, "caption", pa.repeat("Granny", len(rows))), path)
    with pytest.raises(InputError, match="is an edited one"):
        export(out, dest=path)
    assert set(pq.read_table(path)["caption"].to_pylist()) == {"Granny"}


@pytest.mark.parametrize("name", ["joined.csv", "joined.jsonl", "joined.parquet"])
def test_a_joined_table_without_a_record_is_kept_aside_once(out, tmp_path, caplog, name):
    (tmp_path / "shop.csv").write_text("path,note\nphotos/1.jpg,old\n")
    export(out, dest=tmp_path / name, join=tmp_path / "shop.csv")
    (tmp_path / f".{name}.ray-caption.json").unlink()
    (tmp_path / name).chmod(0o600)
    before = (tmp_path / name).read_bytes()
    (tmp_path / "shop.csv").write_text("path,note\nphotos/1.jpg,new\n")
    for _ in range(2):
        export(out, dest=tmp_path / name, join=tmp_path / "shop.csv")
    (copy,) = tmp_path.glob(".*.earlier")
    assert copy.read_bytes() == before != (tmp_path / name).read_bytes()
    assert copy.stat().st_mode & 0o777 == 0o600 and str(copy) in caplog.text


def test_prepare_knows_our_captions_among_edited_ones(out, photos, tmp_path):
    export(out, dest=tmp_path / "a.csv", min_confidence=0.1)
    edited = (tmp_path / "a.csv").read_bytes().replace(b"a woman", b"Granny")
    for name in ("a.csv", "saved as.csv"):
        (tmp_path / name).write_bytes(edited)
    (tmp_path / "mine.csv").write_text("image,caption\nphotos/0.jpg,a ball\nphotos/1.jpg,Granny\n")
    export(out, "sidecar")
    for name, teachers in {"a.csv": 1, "saved as.csv": 1, "photos": 1, "mine.csv": 0}.items():
        summary = ray_caption.prepare(tmp_path / name, tmp_path / "work", min_count=1, val_share=0, test_share=0)
        assert len(summary.teachers) == teachers


@pytest.mark.parametrize("format", [*SETS, "xmp", "sidecar"])
def test_doubtful_captions_are_left_out_counted_and_withdrawn(out, tmp_path, caplog, format):
    set_captions(out, CAPTIONS, DOUBT)
    assert export(out, format, tmp_path / "fresh") == 2 and "left out 1 doubtful caption" in caplog.text
    assert has_caption(tmp_path / "fresh", "2.jpg") and not has_caption(tmp_path / "fresh", "1.jpg")
    assert export(out, format, tmp_path / "set", min_confidence=0) == 3 and has_caption(tmp_path / "set", "1.jpg")
    export(out, format, tmp_path / "set")
    assert contents(tmp_path / "set").keys() == contents(tmp_path / "fresh").keys()
    assert not has_caption(tmp_path / "set", "1.jpg")
    assert export(out, "csv", tmp_path / "all.csv") == 4


def test_a_set_of_only_doubtful_captions_says_the_way_on(out, tmp_path):
    set_captions(out, CAPTIONS, dict.fromkeys(CAPTIONS, 0.1))
    with pytest.raises(RayCaptionError, match="min_confidence=0"):
        export(out, "webdataset", tmp_path / "set")


def test_withdrawing_leaves_all_that_is_a_persons(out, photos, exiftool):
    export(out, "xmp")
    exiftool(photos / "1.jpg.xmp", "-Rating=4", "-Description=Granny", "-overwrite_original")
    (photos / "1.txt").write_text("Granny")
    set_captions(out, CAPTIONS, DOUBT)
    for format in ("xmp", "sidecar"):
        export(out, format, overwrite=True)
    tags = exiftool(photos / "1.jpg.xmp")
    assert (tags["Rating"], tags["Description"], tags.get("AltTextAccessibility")) == (4, "Granny", None)
    assert (photos / "1.txt").read_text() == "Granny"


def test_our_text_is_updated_and_a_persons_is_not(out, photos):
    (photos / "2.txt").write_text(CAPTIONS["2.jpg"] + "\n")  # As a release left it, without a record.
    assert export(out, "sidecar", sentence_case=True) == 3
    (photos / "1.txt").write_text("Granny\n")
    set_captions(out, dict.fromkeys(CAPTIONS, "newer"))
    assert export(out, "sidecar") == 2
    assert [(photos / f"{number}.txt").read_text() for number in range(3)] == ["newer\n", "Granny\n", "newer\n"]


@pytest.mark.parametrize(("format", "suffix"), [("xmp", ".jpg.xmp"), ("sidecar", ".txt")])
def test_a_changed_photo_does_not_get_the_old_caption(out, photos, tmp_path, caplog, format, suffix):
    export(out, format)
    (photos / "1.jpg").write_bytes(scene_bytes(9))
    for dest in (None, tmp_path / "elsewhere"):
        assert export(out, format, dest) == 2
        assert names(dest or photos, f"*{suffix}") == [f"0{suffix}", f"2{suffix}"]
    assert "1 image changed since" in caplog.text


@pytest.mark.parametrize("format", [*SETS, "xmp", "sidecar"])
def test_a_swapped_photo_is_left_out_and_a_restored_one_is_not(caption, tmp_path, format):
    (photos := tmp_path / "same").mkdir()
    for number in range(3):
        draw_scene(number)[0].save(photos / f"{number}.jpg", "BMP")
        os.utime(photos / f"{number}.jpg", (1000, 1000))
    caption(photos, tmp_path / "all")
    set_captions(tmp_path / "all", CAPTIONS)
    for name, new_name in [("0.jpg", "aside"), ("1.jpg", "0.jpg"), ("aside", "1.jpg")]:
        (photos / name).rename(photos / new_name)
    os.utime(photos / "2.jpg", (2000, 2000))
    assert export(tmp_path / "all", format, tmp_path / "set") == 1
    assert has_caption(tmp_path / "set", "2.jpg")


def test_a_restored_tree_keeps_its_sidecars(caption, tmp_path):
    paths = write_photos(tmp_path / "many", range(12))
    caption(tmp_path / "many", tmp_path / "all")
    export(tmp_path / "all", "xmp")
    for path in paths:
        os.utime(path, (1, 1))
    export(tmp_path / "all", "xmp")
    assert len(names(tmp_path / "many", "*.xmp")) == 12


@pytest.mark.parametrize("name", ["1.xmp", "1.XMP", "1.JPG.xmp"])
@pytest.mark.parametrize("was_exported", [False, True])
def test_a_persons_sidecar_under_another_name_is_merged_into(out, photos, exiftool, name, was_exported):
    if was_exported:
        export(out, "xmp")
    exiftool(photos / "theirs.xmp", "-Rating=4")
    (photos / "theirs.xmp").rename(photos / name)
    assert export(out, "xmp") == 3
    assert names(photos, "1.*") == sorted(["1.jpg", name])
    assert exiftool(photos / name).items() >= {"Rating": 4, "Description": CAPTIONS["1.jpg"]}.items()


def test_photos_that_share_a_persons_sidecar_each_get_a_copy(caption, photos, tmp_path, exiftool):
    (photos / "1.png").write_bytes(scene_bytes(7))
    exiftool(photos / "1.xmp", "-Rating=4")
    before = (photos / "1.xmp").read_bytes()
    caption(photos, tmp_path / "both")
    set_captions(tmp_path / "both", {"1.jpg": "one", "1.png": "other"})
    export(tmp_path / "both", "xmp")
    found = [exiftool(photos / name) for name in ("1.jpg.xmp", "1.png.xmp")]
    assert [(tags["Rating"], tags["Description"]) for tags in found] == [(4, "one"), (4, "other")]
    assert (photos / "1.xmp").read_bytes() == before


@pytest.mark.parametrize(("format", "suffix"), [("xmp", ".jpg.xmp"), ("sidecar", ".txt")])
def test_mode_owner_and_link_stay(out, photos, tmp_path, format, suffix):
    export(out, format)
    private, link = photos / f"0{suffix}", photos / f"1{suffix}"
    private.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(private, 1234, 5678)
    before = private.stat()
    link.symlink_to(shutil.move(link, tmp_path / "real"))
    set_captions(out, dict.fromkeys(CAPTIONS, "newer"))
    export(out, format)
    after = private.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert link.is_symlink() and "newer" in (tmp_path / "real").read_text() and "newer" in private.read_text()


def test_csv_has_no_embeddings(caption, photos, tmp_path):
    caption(photos, tmp_path / "all", embeddings=True)
    for format in ("csv", "jsonl"):
        export(tmp_path / "all", format, tmp_path / format, min_confidence=0.1)
    row = json.loads((tmp_path / "jsonl").read_text().splitlines()[0])
    assert len(row.pop("embedding")) > 1
    assert next(csv.reader((tmp_path / "csv").read_text().splitlines())) == list(row)


def test_both_loaders_give_phone_photos_whole_and_upright(caption, tmp_path, monkeypatch):
    import datasets
    import pillow_heif
    import webdataset

    (tmp_path / "phone").mkdir()
    upright = Image.fromarray(np.asarray(draw_scene(1)[0])).resize((96, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("turned.jpg", "turned.png"):
        upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone" / name, exif=exif, quality=95)
    pillow_heif.from_pillow(upright).save(tmp_path / "phone/a.heic", quality=95)
    shutil.copy(tmp_path / "phone/a.heic", tmp_path / "phone/misnamed.jpg")
    upright.save(tmp_path / "phone/plain.jpg", quality=95)
    caption(tmp_path / "phone", tmp_path / "all")
    for format in SETS:
        assert export(tmp_path / "all", format, tmp_path / format) == 5

    monkeypatch.setitem(Image.OPEN, "HEIF", (None, lambda start: False))  # A trainer's Pillow has no such plugin.
    with pytest.raises(OSError):
        Image.open(io.BytesIO((tmp_path / "phone/a.heic").read_bytes())).load()
    shards = webdataset.WebDataset([str(tmp_path / "webdataset/000000.tar")], shardshuffle=False).decode("pil")
    rows = datasets.load_dataset(
        "imagefolder", data_dir=str(tmp_path / "huggingface"), split="train", cache_dir=str(tmp_path / "cache")
    )
    images = [*(sample["jpg"] for sample in shards), *(row["image"] for row in rows)]
    assert [image.size for image in images] == [upright.size] * 10
    assert all(np.abs(np.asarray(image, float) - np.asarray(upright)).mean() < 4 for image in images)
    assert (tmp_path / "phone/plain.jpg").read_bytes() in contents(tmp_path / "huggingface").values()


def test_our_sidecar_is_updated_though_its_name_is_not_utf_8(caption, photos, tmp_path):
    (photos / "0.jpg").rename(photos / os.fsdecode(b"caf\xe9.jpg"))
    caption(photos, tmp_path / "out")
    export(tmp_path / "out", "sidecar", min_confidence=0)
    set_captions(tmp_path / "out", {"caf%E9.jpg": "a better caption"})
    export(tmp_path / "out", "sidecar", min_confidence=0)
    assert (photos / os.fsdecode(b"caf\xe9.txt")).read_text() == "a better caption\n"


@pytest.mark.parametrize("before", [b"<rdf:Alt>", b"<rdf:li "])
def test_a_comment_in_a_sidecar_stays_a_comment(out, photos, exiftool, before):
    export(out, "xmp")
    sidecar = photos / "1.jpg.xmp"
    sidecar.write_bytes(sidecar.read_bytes().replace(before, b"<!--mine-->" + before))
    set_captions(out, {"1.jpg": "newer"})
    export(out, "xmp")
    assert exiftool(sidecar)["Description"] == "newer" and sidecar.read_text().count("<!--mine-->") == 2


def test_the_closing_hint_names_no_file_of_annotations(out, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "ray_caption")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "captions.csv").write_text("image,caption\nphotos/1.jpg,Granny\n")  # As the README names them
    show_captions(str(out), 1)
    assert export(out, dest=caplog.messages[-1].partition(" -o ")[2]) == 4
