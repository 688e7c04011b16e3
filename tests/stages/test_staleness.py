"""A row is done again when something that went into it has changed, and only then."""

import functools
import json
import logging
import os
import shutil
import zipfile
import zlib

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.exported_files import ExportedFiles
from ray_caption.batch.plan import Plan, Target
from ray_caption.batch.staleness import Comparison, RowInputs
from ray_caption.cli.results import show_estimate
from ray_caption.config.parsing import parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.sources.finding import find_sources
from ray_caption.sources.listing import Listing
from ray_caption.stages.estimate import run_estimate
from ray_caption.storage import files, s3
from ray_caption.storage.tables import CAPTIONS, STAMP, PartTable, conform
from tests.support import local
from tests.support.chat_server import chat_server
from tests.support.scenes import encode
from tests.support.shards import write_tar
from tests.support.web_server import web_server

MODEL = "python:tests.stages.test_staleness:Reds"


class Reds:
    """Its caption tells how red the photo is, and what it was asked. It doubts a dark one."""

    version, uses_gpu = "1", False

    def __init__(self, device):
        pass

    def __call__(self, images, prompts):
        reds = [round(image.getpixel((0, 0))[0] / 20) for image in images]
        pairs = zip(reds, prompts, strict=True)
        return [ray_caption.Caption(f"{red} {prompt}", confidence=float(red > 1)) for red, prompt in pairs]


def red(number):
    """All of them have the same size."""
    return encode(Image.new("RGB", (16, 16), (20 * number, 0, 0)), "BMP")


def put(path, number):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(red(number))
    os.utime(path, (1000, 1000))


def swap(a, b):
    aside = a.with_name("aside")
    a.rename(aside), b.rename(a), aside.rename(b)


def restore(folder, copy_function):
    shutil.copytree(folder, folder.with_name("backup"), copy_function=copy_function)
    shutil.rmtree(folder)
    folder.with_name("backup").rename(folder)


def column(out, name="caption"):
    return [row[name] for _, row in sorted(local.rows_by_name(out).items())]


def reds(out):
    return [int(text.split()[0]) for text in column(out)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def photos(tmp_path):
    for number in range(4):
        put(tmp_path / f"photos/{number}.bmp", number)
    return tmp_path / "photos"


@pytest.fixture
def run(out):
    return functools.partial(local.caption, output=out, model=MODEL)


@pytest.fixture
def listed(photos):
    def write(text):
        (photos / "list.csv").write_text(text)
        return photos / "list.csv"

    return write


def test_an_edited_prompt_value_is_captioned_again_and_other_edits_are_copied(run, listed, out, tmp_path):
    first = run(listed("path,kind,image_id\n0.bmp,hat,1\n1.bmp,cap,2\n2.bmp,bag,3\n"), prompt="a {kind}")
    edited = run(listed("path,kind,image_id\n0.bmp,scarf,1\n1.bmp,cap,20\n2.bmp,bag,3\n"))
    assert (edited.succeeded, edited.updated) == (1, 1)
    assert column(out) == ["0 a scarf", "1 a cap", "2 a bag"]
    assert column(out, "run_id") == [edited.run_id, edited.run_id, first.run_id]
    ray_caption.export(out, "coco", tmp_path / "coco.json", min_confidence=0)
    assert sorted(each["image_id"] for each in json.loads((tmp_path / "coco.json").read_text())) == [1, 3, 20]


def test_a_folder_beside_the_list_does_not_blank_the_lists_columns(run, photos, listed, out):
    table = listed("path,sku\n0.bmp,a\n1.bmp,b\n")
    run(table)
    os.utime(photos / "1.bmp", (2000, 2000))
    again = run([photos, table])
    assert (again.succeeded, again.updated) == (2, 0)
    assert column(out, "sku") == ["a", "b", None, None]


def test_cells_of_any_type_follow_their_list_and_then_rest(run, photos, out):
    def write(tags, price):
        pq.write_table(pa.table({"uri": ["0.bmp", "1.bmp"], "tags": tags, "part": price}), photos / "list.parquet")
        return photos / "list.parquet"

    run(write([["a"], None], [float("nan"), 2.0]))
    assert run(photos / "list.parquet").updated == 0
    again = run(write([["a"], ["b", None]], [float("nan"), None]))
    assert (again.planned, again.updated) == (0, 1)
    assert column(out, "tags") == [["a"], ["b", None]] and column(out, "part")[1] is None
    assert run(photos / "list.parquet").updated == 0


def test_one_photo_with_two_prompts_is_refused_before_any_caption(run, listed, out):
    table = listed("path,language,sku\n0.bmp,French,a\n1.bmp,French,b\n0.bmp,German,c\n")
    with pytest.raises(InputError, match=r"0.bmp is listed twice.*\{language\}.*output of its own"):
        run(table, prompt="in {language}")
    assert not list(out.glob("part-*"))
    assert run(listed("path,language,sku\n0.bmp,French,a\n0.bmp,French,c\n"), prompt="in {language}").succeeded == 1


def test_a_fallbacks_prompt_counts_only_for_its_own_rows():
    inputs = RowInputs([pa.field("kind", pa.string())], fallback_prompt_columns=["kind"], fallback_id="seer")
    same = {"uri": ["a", "b"], "source_version": ["1", "1"]}
    listed = pa.table({**same, "kind": ["scarf", "bag"], "_row": [0, 1], STAMP: pa.nulls(2, pa.int64())})
    flags = {"_by_fallback": [True, False], "_redo": [False] * 2, "_failed": [False] * 2}
    written = conform(pa.table({**same, **flags, "kind": ["hat", "cap"], "_part": [0, 0]}), inputs.written)
    due, _, amendments = Comparison(inputs, None).compare(listed, written)
    assert list(due) == [True, False]
    assert amendments.select(["uri", "kind"]).to_pylist() == [{"uri": "b", "kind": "bag"}]


@pytest.mark.parametrize("has_notes", [True, False], ids=["this release", "an earlier one"])
def test_edited_topics_are_captioned_again(caption, tiny_model, photos, out, tmp_path, has_notes):
    a, b, c = json.loads((tiny_model / "model.json").read_text())["vocabulary"][-3:]
    table = tmp_path / "topics.csv"
    table.write_text(f"file,topics\n0.bmp,{a}\n1.bmp,{a} {b} {c}\n2.bmp,\n3.bmp,{b}\n")
    caption(photos, out, topics=table)
    if not has_notes:
        shutil.rmtree(out / "_provenance")
    table.write_text(f"file,topics\n0.bmp,{c}\n1.bmp,{a} {b} {c}\n2.bmp,\n3.bmp,{b} zyzzyva\n")
    assert caption(photos, out, topics=table).succeeded == 1
    assert column(out, "topics") == [[c], [a, b], [], [b]]
    assert caption(photos, out, topics=table).planned == 0


def test_the_end_of_a_long_list_is_checked_and_spelled_like_its_start(run, photos, out):
    table = photos / "list.txt"
    table.write_text("1.BMP\n2.bmp\n")
    run(table)
    (photos / "2.bmp").write_bytes(red(9) + b"longer")
    table.write_text("0.bmp\n" * 120_000 + "1.BMP\n2.bmp\n")
    assert run(table, prune=True).unchecked == 0
    assert reds(out) == [0, 1, 9]


@pytest.mark.parametrize("kind", ["tar", "zip", "parquet"])
def test_a_lists_members_follow_their_container(run, out, tmp_path, kind):
    names, path = ["0", "1"] if kind == "parquet" else ["0.bmp", "1.bmp"], tmp_path / f"a.{kind}"

    def pack(*numbers):
        members = list(zip(names, map(red, numbers), strict=True))
        if kind == "tar":
            write_tar(path, members)
        elif kind == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                for member in members:
                    archive.writestr(*member)
        else:
            pq.write_table(pa.table({"image": [data for _, data in members]}), path)
        os.utime(path, (1000, 1000))

    (tmp_path / "list.txt").write_text("".join(f"{kind}://{name}::{path}\n" for name in names))
    pack(1, 2)
    run(tmp_path / "list.txt")
    pack(1, 7)
    assert run(tmp_path / "list.txt").succeeded == 1
    assert list(pd.read_parquet(out).sort_values("uri").caption.str[0]) == ["1", "7"]


def test_one_listing_versions_a_lists_objects(run, bucket, out, tmp_path, monkeypatch):
    paths = [f"{bucket}/photos/{number % 2}/{number:02}.bmp" for number in range(50)]
    for path in paths:
        files.write_bytes(path, red(1))
    (tmp_path / "list.txt").write_text("\n".join(paths))
    run(tmp_path / "list.txt")
    files.write_bytes(paths[-1], red(5))
    monkeypatch.setattr(s3, "stat", lambda path: pytest.fail(f"{path} was looked up on its own"))
    assert run(tmp_path / "list.txt").succeeded == 1
    assert reds(out) == [1] * 49 + [5]


@pytest.mark.parametrize("as_list", [False, True])
def test_swapped_files_of_equal_size_and_time_are_noticed(run, photos, listed, out, as_list):
    source = listed("path\n0.bmp\n1.bmp\n2.bmp\n3.bmp\n") if as_list else photos
    run(source)
    swap(photos / "1.bmp", photos / "2.bmp")
    assert run(source).succeeded == 2
    assert reds(out) == [0, 2, 1, 3]


def test_a_photo_is_read_once_for_its_caption_and_its_checksum(run, photos, out, monkeypatch):
    read, real = [], files.read
    monkeypatch.setattr(files, "read", lambda path, *limit: read.append(path) or real(path, *limit))
    run(photos)
    assert sorted(files.name(path) for path in read if path.endswith(".bmp")) == ["0.bmp", "1.bmp", "2.bmp", "3.bmp"]
    notes = pd.read_parquet(out / "_provenance").sort_values("uri")
    assert list(notes["_checksum"]) == [f"{len(red(n))}-{zlib.crc32(red(n)):08x}" for n in range(4)]


def test_a_damaged_file_in_a_photos_place_does_not_keep_its_caption(run, photos, out):
    run(photos)
    (photos / "1.bmp").write_bytes(bytes(len(red(1))))
    os.utime(photos / "1.bmp", (1000, 1000))
    run(photos)
    assert column(out, "error_kind") == [None, "corrupt", None, None]


@pytest.mark.parametrize("copy_function", [shutil.copy2, shutil.copyfile], ids=["same times", "new times"])
def test_a_restored_tree_is_read_once_and_not_captioned_again(run, photos, out, monkeypatch, copy_function):
    run(photos)
    restore(photos, copy_function)
    put(photos / "3.bmp", 8)
    again = run(photos)
    assert (again.succeeded, again.unchecked, reds(out)) == (1, 0, [0, 1, 2, 8])
    assert column(out, "source_version") == [files.stat(str(path)).version for path in sorted(photos.iterdir())]
    read, real = [], files.read
    monkeypatch.setattr(files, "read", lambda path, *limit: read.append(path) or real(path, *limit))
    assert run(photos).planned == 0
    assert read and not any(path.endswith(".bmp") for path in read)


def test_rows_without_checksums_tell_a_swap_from_a_restore(run, photos, out):
    run(photos)
    shutil.rmtree(out / "_provenance")
    assert run(photos).planned == 0
    swap(photos / "0.bmp", photos / "1.bmp")
    assert run(photos).succeeded == 2 and reds(out) == [1, 0, 2, 3]
    shutil.rmtree(out / "_provenance")
    run(photos)
    restore(photos, shutil.copy2)
    restored = run(photos)
    assert (restored.planned, restored.unchecked) == (0, 4)


def test_a_kill_between_a_note_and_its_row_leaves_the_row_due(run, photos, out, monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    run(photos)
    swap(photos / "1.bmp", photos / "2.bmp")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PartTable, "write_part", killed)
        run(photos)
    run(photos)
    assert reds(out) == [0, 2, 1, 3]


@pytest.mark.parametrize("has_notes", [True, False], ids=["by its checksum", "by the old file"])
def test_a_move_onto_other_photos_of_equal_size_captions_those(run, photos, out, tmp_path, has_notes):
    first = run(photos)
    moved = shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copyfile)
    put(moved / "2.bmp", 9)
    shutil.rmtree(photos if has_notes else out / "_provenance")
    assert run(moved, moved_from=photos).succeeded == 1
    assert reds(out) == [0, 1, 9, 3]
    assert ray_caption.export(out, "jsonl", tmp_path / "new.jsonl", since=first.run_id) == 4


def test_unchecked_urls_are_counted_and_content_stands_in_for_an_etag(run, out, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ray_caption")
    with web_server() as server:
        photos = {"/0.bmp": red(0), "/1.bmp": red(1)}
        server.script = lambda request: (200, {}, photos[request.path])
        (tmp_path / "list.txt").write_text("".join(f"{server.url}{path}\n" for path in photos))
        rerun = functools.partial(run, tmp_path / "list.txt", allow_private_urls=True)
        assert rerun().unchecked == 0
        photos["/1.bmp"] = red(6)
        assert rerun().unchecked == 2
        assert "2 not checked for changes" in caplog.text and "check_changes=True" in caplog.text
        checked = rerun(check_changes=True)
    assert (checked.succeeded, checked.unchecked, reds(out)) == (1, 0, [0, 6])


@pytest.mark.parametrize("format", ["webdataset", "huggingface"])
def test_our_own_training_set_is_skipped_unless_it_is_named(run, photos, out, tmp_path, format):
    run(photos)
    ray_caption.export(out, format, photos / "set", min_confidence=0)
    again = run(photos)
    assert again.listed == 4 and again.skipped_by_reason["in an exported training set"]
    assert run(photos / "set", output=tmp_path / "other").succeeded == 4


@pytest.mark.parametrize(("format", "pattern"), [("webdataset", "*.tar"), ("huggingface", "*/*.bmp")])
def test_a_training_set_is_known_even_if_its_files_are_listed_before_its_record(run, photos, out, format, pattern):
    run(photos)
    ray_caption.export(out, format, photos / "set", min_confidence=0)
    exported = next((photos / "set").glob(pattern))
    assert ExportedFiles()(str(exported), str(photos))
    assert not ExportedFiles()(str(exported), str(photos / "set"))
    assert not ExportedFiles()(str(photos / "000000.tar"), str(photos.parent))


def test_a_dry_run_shows_the_fallbacks_captions(photos, executor, capsys):
    with chat_server() as server:
        settings = {"input": photos, "model": MODEL, "fallback": "openai:seer", "endpoint": server.endpoint}
        found = run_estimate(parse(CaptionSettings, settings), executor)
    redone = {files.name(row["uri"]): row["fallback_caption"] for row in found.sample if "fallback_caption" in row}
    assert redone == dict.fromkeys(["0.bmp", "1.bmp"], "A photo of 16 by 16.")
    show_estimate(found, 10)
    assert capsys.readouterr().out.count("A photo of 16 by 16.") == 2


def test_a_plan_of_many_steps_finds_what_a_plan_of_one_does(tmp_path, monkeypatch):
    def planned(name):
        (tmp_path / name).mkdir()
        plan = Plan(str(tmp_path / name), Listing(find_sources(tmp_path / "list.txt"), list, check_changes=False))
        plan.spool.extend()
        plan.compare(Target(table))
        return plan.repeated, [uri for uri, _ in plan.new_images()], sorted(plan.vanished()["uri"].to_pylist())

    uris = [f"/photos/{number:03}.jpg" for number in range(300)]
    (tmp_path / "list.txt").write_text("\n".join(uris[20:] + uris[-7:]))
    table = PartTable(str(tmp_path / "out"), CAPTIONS)
    run_id = "000001-20260101T000000Z"
    table.write_part(table.part_path(run_id, 0), pa.table({"uri": uris[:250], "run_id": [run_id] * 250}))
    whole = planned("whole")
    monkeypatch.setattr("ray_caption.batch.scratch._SPILL_ROWS", 30)
    assert planned("steps") == whole and whole[:2] == (7, uris[250:])
