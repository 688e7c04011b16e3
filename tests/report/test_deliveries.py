"""The exports that other tools open, each opened by that tool."""

import csv
import functools
import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import ray_caption
from ray_caption import InputError, RayCaptionError, export
from ray_caption.exports import training_sets
from ray_caption.sources.reading import read_image
from ray_caption.storage import files
from tests.support.deliveries import CAPTIONS, NASTY, set_captions
from tests.support.scenes import draw_scene, encode, scene_bytes
from tests.support.shards import write_tar
from tests.support.web_server import web_server


def test_filters_and_wording(out, tmp_path):
    def exported(**options):
        export(out, dest=tmp_path / "rows.parquet", **options)
        return pd.read_parquet(tmp_path / "rows.parquet").set_index("file_name").caption.to_dict()

    assert exported().keys() == {*CAPTIONS, "bad.jpg"}
    assert exported(min_confidence=0.7).keys() == {"0.jpg", "2.jpg"}
    assert exported(search="MAN on", sentence_case=True) == {"2.jpg": "A man on the grass."}
    assert exported(search="猫 ]]>").keys() == {"0.jpg"}
    with pytest.raises(InputError, match="from 0 to 1"):
        exported(min_confidence=50)


def test_exiftool_reads_xmp_and_the_photo_is_untouched(out, photos, exiftool):
    before = files.stat(str(photos / "0.jpg"))
    assert export(out, "xmp") == 3
    tags = exiftool(photos / "0.jpg.xmp")
    assert (tags["Description"], tags["AltTextAccessibility"], tags.get("Warning")) == (NASTY, NASTY, None)
    assert files.stat(str(photos / "0.jpg")) == before

    set_captions(out, {"0.jpg": "a better\x01caption"})
    export(out, "xmp")
    assert exiftool(photos / "0.jpg.xmp")["Description"] == "a better caption"


def test_xmp_is_merged_and_keeps_a_persons_text(out, photos, exiftool, caplog):
    exiftool(photos / "1.xmp", "-Description=Granny", "-Description-de=Oma", "-Subject=beach", "-Rating=4")
    exiftool(photos / "2.xmp", "-Rating=2", "-api", "Compact=Shorthand")
    (photos / "0.xmp").write_text("<x:xmpmeta> cut")
    assert export(out, "xmp", short_names=True) == 1
    assert "kept the other text in 1 file" in caplog.text and "cannot be read as XMP" in caplog.text
    theirs = {"Description": "Granny", "Description-de": "Oma", "Subject": "beach", "Rating": 4}
    assert exiftool(photos / "1.xmp").items() >= (theirs | {"AltTextAccessibility": CAPTIONS["1.jpg"]}).items()
    assert exiftool(photos / "2.xmp").items() >= {"Rating": 2, "Description": CAPTIONS["2.jpg"]}.items()

    exiftool(photos / "2.xmp", "-Description=Uncle Bo", "-overwrite_original")
    set_captions(out, {"2.jpg": "a newer caption"})
    export(out, "xmp", short_names=True)
    assert (
        exiftool(photos / "2.xmp").items()
        >= {"Description": "Uncle Bo", "AltTextAccessibility": "a newer caption"}.items()
    )

    export(out, "xmp", short_names=True, overwrite=True)
    assert exiftool(photos / "1.xmp").items() >= (theirs | {"Description": CAPTIONS["1.jpg"]}).items()
    assert (photos / "0.xmp").read_text() == "<x:xmpmeta> cut"


def read_shards(folder):
    import webdataset

    samples = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False).decode("pil")
    return {each["txt"]: each["jpg"].tobytes() for each in samples}


def read_image_folder(folder):
    import datasets

    rows = datasets.load_dataset(
        "imagefolder", data_dir=str(folder), split="train", cache_dir=str(folder.parent / "cache")
    )
    return {row["caption"]: row["image"].tobytes() for row in rows}


@pytest.mark.parametrize(("format", "read"), [("webdataset", read_shards), ("huggingface", read_image_folder)])
def test_a_training_set_opens_in_its_own_reader_and_in_prepare(out, tmp_path, monkeypatch, format, read):
    monkeypatch.setattr(training_sets, "_SHARD_PHOTOS", 2)
    assert export(out, format, tmp_path / "set") == 3
    expected = {text: scene_bytes(number) for number, text in enumerate(CAPTIONS.values())}
    assert read(tmp_path / "set") == {text: Image.open(io.BytesIO(data)).tobytes() for text, data in expected.items()}

    summary = ray_caption.prepare(tmp_path / "set", tmp_path / "work", min_count=1, val_share=0, test_share=0)
    corpus = pd.read_parquet(tmp_path / "work/corpus.parquet")
    assert {row.captions[0]: read_image(row.uri) for row in corpus.itertuples()} == expected
    assert len(summary.teachers) == 1

    (tmp_path / "set/notes.md").write_text("mine")
    assert export(out, format, tmp_path / "set", search="woman") == 1
    assert len([path for path in (tmp_path / "set").rglob("*") if path.suffix in (".tar", ".jpg")]) == 1
    assert (tmp_path / "set/notes.md").exists()


@pytest.mark.parametrize("format", ["webdataset", "huggingface", "xmp", "sidecar"])
def test_odd_names_stay_inside_the_destination(caption, tmp_path, format):
    write_tar(tmp_path / "a.tar", [("../../../up.jpg", scene_bytes(0)), ('/<a> "b".c.jpg', scene_bytes(1))])
    with web_server() as server:
        server.script = lambda request: (200, {}, scene_bytes(2))
        (tmp_path / "urls.txt").write_text("".join(f"{server.url}/{'%2e%2e%2F' * 9}x.jpg?id={n}\n" for n in (1, 2)))
        caption([tmp_path / "a.tar", tmp_path / "urls.txt"], tmp_path / "out", allow_private_urls=True)
        before = set(tmp_path.rglob("*"))
        assert export(tmp_path / "out", format, tmp_path / "a/b/c/set", allow_private_urls=True) == 4
    new = [
        path for path in set(tmp_path.rglob("*")) - before if path.is_file() and not path.name.endswith("sidecars.json")
    ]
    assert all(path.is_relative_to(tmp_path / "a/b/c/set") for path in new)
    assert len(new) == {"webdataset": 2, "huggingface": 6}.get(format, 4)


def test_a_training_set_leaves_out_changed_photos_and_spares_a_foreign_folder(out, photos, tmp_path, caplog):
    with pytest.raises(InputError, match="not an earlier export"):
        export(out, "huggingface", photos)
    (photos / "0.jpg").write_bytes(scene_bytes(9))
    (photos / "1.jpg").unlink()
    assert export(out, "huggingface", tmp_path / "set") == 1
    assert "1 changed since" in caplog.text and "1 missing" in caplog.text


def test_a_photo_that_was_replaced_on_its_server_is_not_paired_with_the_old_caption(caption, tmp_path, caplog):
    with web_server() as server:
        server.files = {"/a.jpg": scene_bytes(0), "/b.png": encode(draw_scene(1)[0], "PNG")}
        (tmp_path / "urls.txt").write_text("".join(f"{server.url}{path}\n" for path in server.files))
        caption(tmp_path / "urls.txt", tmp_path / "out", allow_private_urls=True)
        server.files["/a.jpg"] = scene_bytes(2)
        export(tmp_path / "out", "webdataset", tmp_path / "set", allow_private_urls=True)
    assert list(read_shards(tmp_path / "set").values()) == [draw_scene(1)[0].tobytes()]
    export(tmp_path / "out", dest=tmp_path / "a.html")
    assert "1 changed since" in caplog.text and "the page lacks 2 photos" in caplog.text


@pytest.mark.parametrize("format", ["webdataset", "huggingface"])
def test_a_training_set_leaves_out_photos_that_opt_out(caption, tmp_path, caplog, format):
    tags = {"/0.jpg": "noai", "/1.jpg": "noindex", "/2.jpg": "noimageai"}
    with web_server() as server:
        server.script = lambda request: (200, {"X-Robots-Tag": tags[request.path]}, scene_bytes(0))
        (tmp_path / "urls.txt").write_text("".join(f"{server.url}{path}\n" for path in tags))
        caption(tmp_path / "urls.txt", tmp_path / "out", allow_private_urls=True)
        run = functools.partial(export, tmp_path / "out", allow_private_urls=True)
        assert run(format, tmp_path / "set", keep_noai=True) == 3
        assert run(format, tmp_path / "set") == 1
        run("html", tmp_path / "a.html")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "set").iterdir() if path.is_file())
    assert [path for path in tags if f"{server.url}{path}".encode() in stored] == ["/1.jpg"]
    assert "2 served with X-Robots-Tag: noai" in caplog.text
    assert "the page lacks" not in caplog.text


def test_a_join_takes_the_column_that_is_named(out, photos, tmp_path):
    table = photos / "shoes.csv"
    table.write_text("front,side\n0.jpg,1.jpg\n0.jpg,2.jpg\n")
    with pytest.raises(InputError, match="front or side.*image_column"):
        export(out, dest=tmp_path / "joined.csv", join=table)
    export(out, dest=tmp_path / "joined.csv", join=table, image_column="side")
    assert list(pd.read_csv(tmp_path / "joined.csv").caption) == [CAPTIONS["1.jpg"], CAPTIONS["2.jpg"]]
    export(out, "sidecar", join=table, image_column="side")
    assert sorted(path.name for path in photos.glob("*.txt")) == ["1.txt", "2.txt"]
    with pytest.raises(InputError, match="needs `join`"):
        export(out, dest=tmp_path / "rows.csv", image_column="side")


def test_the_loose_photos_of_a_mixed_output_get_their_sidecars(caption, photos, tmp_path, caplog):
    write_tar(photos / "a.tar", [("inside.jpg", scene_bytes(5))])
    caption(photos, tmp_path / "out")
    assert export(tmp_path / "out", "xmp") == len(list(photos.glob("*.xmp"))) == 3
    assert "1 image in a container" in caplog.text


def test_signed_urls_come_from_the_joined_table(caption, tmp_path):
    with web_server() as server:
        server.script = lambda request: (200, {}, scene_bytes(0)) if "token=secret" in request.path else (403, {}, b"")
        (tmp_path / "urls.txt").write_text(f"{server.url}/a.jpg?token=secret")
        caption(tmp_path / "urls.txt", tmp_path / "out", allow_private_urls=True)
        with pytest.raises(RayCaptionError, match="private_url"):
            export(tmp_path / "out", "webdataset", tmp_path / "set", join=tmp_path / "urls.txt")
        with pytest.raises(RayCaptionError, match="answered 403"):
            export(tmp_path / "out", "webdataset", tmp_path / "set", allow_private_urls=True)
        for format, dest, file in (("webdataset", "set", "set/000000.tar"), ("html", "a.html", "a.html")):
            export(tmp_path / "out", format, tmp_path / dest, join=tmp_path / "urls.txt", allow_private_urls=True)
            assert b"secret" not in (tmp_path / file).read_bytes()
    assert "data:image/jpeg" in (tmp_path / "a.html").read_text()


def test_exports_go_to_s3(out, bucket, photos):
    (photos / "list.txt").write_text("1.jpg\n")
    for format, files_written in {"xmp": 3, "webdataset": 2, "huggingface": 5}.items():
        assert export(out, format, f"{bucket}/{format}") == export(out, format, f"{bucket}/{format}") == 3
        assert len(list(files.walk(f"{bucket}/{format}"))) == files_written
    export(out, dest=f"{bucket}/joined.csv", join=photos / "list.txt")
    assert CAPTIONS["1.jpg"].encode() in files.read_bytes(f"{bucket}/joined.csv")


def test_a_join_has_every_row_of_the_table_as_it_is_today(out, tmp_path):
    table = [
        ["sku", "Image", "caption", "change"],
        ["007", "photos/0.jpg", "old, text", "-5"],
        ["008", "photos\\0.JPG", "", "+1.5"],
        ["009", "", "no photo yet", ""],
        ["010", "photos/new.jpg", "", ""],
        ["011", "photos/bad.jpg", "", ""],
        ["012", "photos/1.jpg", "", ""],
    ]
    with open(tmp_path / "catalogue.csv", "w", newline="") as file:
        csv.writer(file).writerows(table)
    for _ in range(2):
        assert export(out, dest=tmp_path / "joined.csv", join=tmp_path / "catalogue.csv", min_confidence=0.7) == 6
    joined = pd.read_csv(tmp_path / "joined.csv", dtype=str, keep_default_na=False)
    assert [joined.columns[:4].tolist(), *joined.to_numpy()[:, :4].tolist()] == table
    assert joined.generated_caption.tolist() == [NASTY, NASTY, "", "", "", ""]
    reasons = [error.partition(":")[0] for error in joined.generated_caption_error]
    assert reasons == ["", "", "no_photo", "not_captioned", "corrupt", "doubtful"]


def test_a_join_keeps_parquet_types_and_never_replaces_the_table(out, tmp_path):
    table = pa.table({"id": [7, 8], "path": ["photos/2.jpg", None], "tags": [["a"], []]})
    pq.write_table(table, tmp_path / "catalogue.parquet")
    for name in ("joined.parquet", "joined.jsonl") * 2:
        export(out, dest=tmp_path / name, join=tmp_path / "catalogue.parquet")
    joined = pq.read_table(tmp_path / "joined.parquet")
    assert joined.select(table.column_names) == table and joined["caption"].to_pylist() == [CAPTIONS["2.jpg"], None]
    for options, message in [
        ({"dest": tmp_path / "catalogue.parquet", "overwrite": True}, "is the table to join"),
        ({"since": 1}, "cannot go with"),
        ({"join": tmp_path / "photos"}, "not a table to join"),
    ]:
        with pytest.raises(InputError, match=message):
            export(out, **{"join": tmp_path / "catalogue.parquet"} | options)
