"""Ordinary mishaps: unmounted folders, damaged files, moved photos. Nothing is lost, and nothing passes unnoticed."""

import logging
import os
import random
import shutil
import tarfile
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import ray_caption
from ray_caption import InputError, RayCaptionError
from ray_caption.batch import spool
from ray_caption.captioners import predictors
from ray_caption.images import decoding_process
from ray_caption.sources.containers.index import ITEMS
from ray_caption.storage import files
from ray_caption.storage import local as local_files
from tests.support import local
from tests.support.scenes import scene_bytes, write_photos
from tests.support.shards import write_tar
from tests.support.tiny import write_model


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(4))
    write_photos(tmp_path / "photos/mount", range(4, 30))
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def rows(out):
    return pd.read_parquet(out).set_index("uri").sort_index()


def write_list(path, entries):
    path.write_text("".join(f"{entry}\n" for entry in entries))
    return path


def shard_of(path, numbers):
    path.parent.mkdir(exist_ok=True)
    return write_tar(path, [(f"{n}.jpg", scene_bytes(n)) for n in numbers])


def test_pruning_most_rows_is_refused_with_the_way_on(caption, photos, out, tmp_path):
    caption(photos, out)
    cut_list = write_list(tmp_path / "list.txt", photos.glob("*.jpg"))
    shutil.rmtree(photos / "mount")
    write_photos(photos, [30])
    for source in (cut_list, photos):
        with pytest.raises(InputError, match="26 of 30 rows would be pruned.*max_pruned_share=1"):
            caption(source, out, prune=True)
    assert len(rows(out)) == 31
    assert caption(photos, out, prune=True, max_pruned_share=1).pruned == 26


def test_a_run_that_fails_prunes_nothing(caption, photos, out, tmp_path):
    caption(photos, out)
    listed = write_list(tmp_path / "list.txt", [f"nowhere/{n}x.jpg" for n in range(30)])
    with pytest.raises(RayCaptionError, match="No image could be read"):
        caption(listed, out, prune=True, max_pruned_share=1)
    assert rows(out).caption.count() == 30


DAMAGE = {
    "a zeroed stretch": lambda data: data[:20_000] + bytes(9_000) + data[29_000:],
    "a preallocated download": lambda data: data[:30_000] + bytes(len(data) - 30_000),
    "all zeros": lambda data: bytes(len(data)),
    "an error page": lambda data: b"<html>Not found</html>",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_shard_is_reported_costs_no_caption_and_is_forgotten_once_mended(caption, out, tmp_path, damage):
    shard = shard_of(tmp_path / "shards/a.tar", range(60))
    whole = shard.read_bytes()
    caption(shard.parent, out)
    before = rows(out)
    shard.write_bytes(damage(whole))
    shard_of(tmp_path / "shards/b.tar", [60, 61])
    for _ in range(2):
        with pytest.raises(RayCaptionError, match="1 path could not be read, such as .*a.tar") as raised:
            caption(shard.parent, out, prune=True, max_pruned_share=1)
    assert raised.value.exit_status == 1 and ray_caption.status(out)["state"] == "incomplete"
    after = rows(out)
    assert after.caption[before.index].equals(before.caption) and after.caption.count() == 62
    assert after.error_kind.dropna().to_dict() == {str(shard): "corrupt"}
    with pytest.raises(InputError, match="a.tar is not a whole"):
        ray_caption.prepare(shard, tmp_path / "work")
    shard.unlink()
    assert caption(shard.parent, out).vanished == 61 and str(shard) in rows(out).index
    shard.write_bytes(whole)
    assert caption(shard.parent, out).planned == 0 and len(rows(out)) == 62


@pytest.mark.parametrize("listed", [False, True], ids=["shard", "list of its members"])
def test_an_upgrade_over_a_damaged_shard_costs_no_caption(caption, out, tmp_path, listed):
    shard = shard_of(tmp_path / "a.tar", range(40))
    whole = shard.read_bytes()
    caption(shard, out)
    source = write_list(tmp_path / "list.txt", rows(out).index) if listed else shard
    shard.write_bytes(whole[:512] + bytes(3_000) + whole[3_512:])  # The first member keeps only its header.
    with suppress(RayCaptionError):
        caption(source, out, beam_size=1, upgrade=True)
    assert rows(out).caption.count() == 40
    shard.write_bytes(whole)
    assert 0 < caption(source, out).succeeded < 5
    assert rows(out).caption.count() == len(rows(out)) == 40


def test_members_beyond_damage_are_captioned_and_joined_shards_are_whole(caption, out, tmp_path):
    first, second = (
        shard_of(tmp_path / f"{name}.tar", numbers).read_bytes() for name, numbers in enumerate([range(40), [40]])
    )
    (tmp_path / "joined.tar").write_bytes(first + second)
    assert caption(tmp_path / "joined.tar", out).succeeded == 41
    (tmp_path / "holed.tar").write_bytes(DAMAGE["a zeroed stretch"](first))
    with pytest.raises(RayCaptionError, match="could not be read"):
        caption(tmp_path / "holed.tar", tmp_path / "holed")
    assert rows(tmp_path / "holed").caption.count() >= 32


def test_an_unchanged_photo_never_loses_its_caption_to_an_error(caption, photos, out):
    caption(photos, out)
    with pytest.raises(RayCaptionError, match="too_large"):
        caption(photos, out, beam_size=1, upgrade=True, max_bytes=10)
    assert rows(out).caption.count() == 30 and caption(photos, out).succeeded == 30


def test_overwrite_deletes_only_once_something_is_captioned(caption, photos, out, tmp_path):
    listed = write_list(tmp_path / "list.txt", photos.glob("*.jpg"))
    caption(listed, out)
    photos.rename(tmp_path / "away")
    for share in (0.5, 1):
        with pytest.raises(RayCaptionError, match="No image could be"):
            caption(listed, out, beam_size=1, overwrite=True, max_failed_share=share)
    assert rows(out).caption.count() == 4
    (tmp_path / "away").rename(photos)
    assert caption(listed, out, beam_size=3).planned == 0


def test_a_run_killed_before_its_first_row_goes_on_with_its_own_model(photos, out, tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(spool.Spool, "extend", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        local.caption(photos, out, model=tiny_model)
    assert local.caption(photos, out).succeeded == 30
    assert ray_caption.status(out)["model"] == str(tiny_model)


def test_an_output_without_rows_takes_another_model(caption, photos, out, tiny_backbone, tmp_path):
    with pytest.raises(InputError, match="No images"):
        caption(photos / "*.png", out)
    assert caption(photos, out, model=write_model(tmp_path / "other", tiny_backbone, seed=1)).succeeded == 30


def test_moved_photos_are_noticed_and_keep_their_captions(caption, executor, photos, out, tmp_path, caplog):
    shard_of(photos / "a.tar", [40, 41])
    caption(photos, out)
    ray_caption.export(out, "sidecar", tmp_path / "texts")
    before, moved = rows(out), shutil.copytree(photos, tmp_path / "nas/photos", copy_function=shutil.copyfile)
    shutil.rmtree(photos)
    with pytest.raises(InputError, match=f"`moved_from={photos}`"):
        caption(moved, out)
    with pytest.raises(InputError, match="no row under"):
        caption(moved, out, moved_from=tmp_path / "typo")
    (moved / "0.jpg").write_bytes(scene_bytes(0) + b"edited")
    executor.uris.clear()
    for _ in range(2):
        caption(moved, out, moved_from=photos)
    assert executor.uris == [str(moved / "0.jpg")]
    assert list(rows(out).index) == [uri.replace(str(photos), str(moved)) for uri in before.index]
    assert ray_caption.export(out, "sidecar", tmp_path / "texts") == len(list(tmp_path.glob("texts/**/*.txt"))) == 32


def test_a_renamed_subfolder_gets_a_warning_whose_advice_works(caption, photos, out, caplog):
    caption(photos, out)
    (photos / "mount").rename(photos / "year=2026")
    caption(photos, out)
    setting = f"{photos}/mount={photos}/year=2026"
    assert f"`moved_from={setting}`" in caplog.text and len(rows(out)) == 56
    assert caption(photos, out, moved_from=setting).planned == 0 and len(rows(out)) == 30


def test_a_flipped_bit_never_changes_a_row_in_silence(caption, photos, out):
    caption(photos, out)
    (part,) = out.glob("part-*")
    whole, chance, noticed = part.read_bytes(), random.Random(0), 0
    ray_caption.export(out, "jsonl", out.parent / "whole.jsonl")
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        part.write_bytes(damaged)
        try:
            ray_caption.export(out, "jsonl", out.parent / "now.jsonl")
            assert (out.parent / "now.jsonl").read_bytes() == (out.parent / "whole.jsonl").read_bytes()
        except InputError as error:
            noticed += str(part) in str(error)
    assert noticed > 280


def test_a_damaged_part_costs_only_its_own_rows_and_stops_no_overwrite(caption, photos, out):
    shard_of(photos / "a.tar", [40])
    caption(photos, out, limit=5)
    caption(photos, out)
    first, (index,) = min(out.glob("part-*")), out.glob("_index/*")
    for path in (first, index):
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=f"{first} is not a readable.*Delete it"):
        caption(photos, out)
    first.unlink()
    assert caption(photos, out).succeeded == 5
    min(out.glob("part-*")).write_bytes(b"")
    assert caption(photos, out, overwrite=True).succeeded == len(rows(out)) == 31


def test_a_grid_that_is_not_finite_is_an_error_row(caption, photos, out, tiny_backbone, tmp_path, monkeypatch):
    build = predictors.grid_encoder

    def overflowing(*arguments):
        def encode(pixels):
            features = real(pixels)
            features.cells[1, 0, 0] = torch.inf
            return features

        real = build(*arguments)
        return encode

    monkeypatch.setattr(predictors, "grid_encoder", overflowing)
    assert caption(photos, out).failures == {"not_finite": 1}
    (row,) = rows(out).dropna(subset="error").itertuples()
    assert pd.isna(row.caption) and "--precision" in row.error
    (photos / "captions.csv").write_text("image,caption\n0.jpg,a\n1.jpg,a\n2.jpg,a\n")
    ray_caption.prepare(photos, tmp_path / "work")
    assert local.extract(tmp_path / "work", backbone=tiny_backbone).failures == {"not_finite": 1}


def test_a_workers_own_fault_marks_no_image(caption, photos, out, monkeypatch):
    def read(path, limit=None):
        if path.endswith(".jpg"):
            raise InputError("The AWS settings cannot be used.")
        return real(path, limit)

    real = files.read
    monkeypatch.setattr(files, "read", read)
    with pytest.raises(InputError, match="AWS settings"):
        caption(photos, out)
    assert ray_caption.status(out)["rows"] == 0


def test_lack_of_memory_is_tried_again(caption, photos, out, monkeypatch):
    with monkeypatch.context() as patch:
        replies, ask = iter([b"M"]), decoding_process.DecodingProcess._ask
        patch.setattr(decoding_process.DecodingProcess, "_ask", lambda *given: next(replies, None) or ask(*given))
        assert caption(photos, out).failures == {"out_of_memory": 1}
    assert caption(photos, out).succeeded == 1


def test_stray_quotes_swallow_no_rows_unnoticed(caption, photos, out, tmp_path, caplog):
    notes = {3: '"12 inch', 20: 'a 14"'}
    lines = ["path,note", *(f"{path},{notes.get(place, 'fine')}" for place, path in enumerate(photos.glob("mount/*")))]
    assert caption(write_list(tmp_path / "list.csv", lines), out).succeeded == 9  # It is well-formed CSV.
    assert caplog.text.count("line 5, opens a quote that closes on line 22") == 1
    plain = [line.replace(",", "\t") for line in lines]
    assert caption(write_list(tmp_path / "list.tsv", plain), tmp_path / "plain").succeeded == 26
    with pytest.raises(InputError, match="line 5, opens a quote that never closes"):
        caption(write_list(tmp_path / "list.csv", lines[:11]), out)


def test_blank_paths_repeated_names_and_other_splits_are_counted_or_matched(caption, photos, out, tmp_path):
    lines = ["path,split", "photos/0.jpg,Test", "photos/1.jpg, testing", ",test", "photos/2.jpg,train"]
    listed = write_list(tmp_path / "list.csv", lines)
    caption(listed, out, split="train")
    run = caption(listed, out, split="test")
    assert (run.succeeded, run.vanished, run.skipped_by_reason) == (2, 0, {"without a path": 1})
    shard = write_tar(tmp_path / "a.tar", [("a.jpg", scene_bytes(n)) for n in range(50)])
    assert caption(shard, out).skipped_by_reason == {"with a name that comes again": 49}


def test_a_small_job_that_mostly_fails_does_not_pass(caption, photos, out, tmp_path):
    listed = write_list(tmp_path / "list.txt", [*photos.glob("[012].jpg"), *(f"gone{n}.jpg" for n in range(60))])
    with pytest.raises(RayCaptionError, match="60 of 63 images failed"):
        caption(listed, out)
    assert rows(out).caption.count() == 3


def test_many_small_reruns_leave_few_parts(caption, photos, out):
    for limit in range(1, 21):
        caption(photos, out, limit=limit)
    assert len(list(out.glob("part-*"))) == 8 and rows(out).run_id.nunique() == len(rows(out)) == 20


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_shuffled_list_reads_each_container_about_twice(caption, out, tmp_path, monkeypatch, kind):
    images = [scene_bytes(n % 12) + os.urandom(8000) for n in range(400)]
    for name in ("a", "b", "c"):
        write_tar(tmp_path / f"{name}.tar", [(f"{n}.jpg", image) for n, image in enumerate(images)])
        pq.write_table(pa.table({"image": images}), tmp_path / f"{name}.parquet")
    entries = [f"{kind}://{n}{'.jpg' * (kind == 'tar')}::{name}.{kind}" for name in "abc" for n in range(400)]
    listed = write_list(tmp_path / "list.txt", random.Random(0).sample(entries, len(entries)))
    opened, open_read, read_range = [], local_files.open_read, local_files.read_range
    monkeypatch.setattr(local_files, "open_read", lambda path: opened.append(path) or open_read(path))
    monkeypatch.setattr(local_files, "read_range", lambda path, *span: opened.append(path) or read_range(path, *span))
    assert caption(listed, out).succeeded == 1200
    assert opened.count(str(tmp_path / f"a.{kind}")) <= 4
    scores = rows(out).score
    assert scores.groupby(scores.index.str.extract(r"//(\d+)")[0].astype(int).values % 12).std().max() < 1e-3


def test_reads_in_flight_are_bounded_in_bytes(caption, out, tmp_path, monkeypatch):
    from ray_caption.sources import reading

    monkeypatch.setattr(reading, "_BYTES_IN_FLIGHT", 4 * len(scene_bytes(0)))
    paths = list(write_photos(tmp_path / "photos", range(44)))
    started, real = [], files.read
    monkeypatch.setattr(files, "read", lambda path, limit: started.append(path) or real(path, limit))
    items = pa.Table.from_pylist([{"uri": path} for path in paths], ITEMS)
    ahead = [len(started) - done for done, _ in enumerate(reading.read_items(items, 32, 10**6))]
    assert len(ahead) == 44 and max(ahead) <= 6


def test_what_is_skipped_is_summed_up_by_reason(caption, out, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ray_caption")
    names = ["a.jpg", "3f2a9c0d", "b.mov", "c.mov", "LICENSE", "a_mask.png", "drafts/deep/d.jpg", "#recycle/a.jpg"]
    for name in [*names, "@eaDir/a.jpg/THUMB.jpg", "x/.ipynb_checkpoints/a.jpg", ".Trash-1000/a.jpg"]:
        files.write_bytes(f"{tmp_path}/drafts/photos/{name}", scene_bytes(0))
    run = caption(tmp_path / "drafts/photos", out, exclude=["*_mask.png", "drafts"])
    assert sorted(map(files.name, rows(out).index)) == ["3f2a9c0d", "a.jpg"] and run.skipped == 9
    assert run.skipped_by_reason["excluded"] == 2 and f"2 .mov, such as {tmp_path}/drafts/photos/b.mov" in caplog.text
    assert caption(tmp_path / "drafts/photos/#recycle", out).succeeded == 1


def test_braces_are_expanded_and_a_named_shard_may_not_be_absent(caption, photos, out, tmp_path):
    for number in (0, 1, 3):
        shard_of(tmp_path / f"{number:05}.tar", [number])
    assert caption(tmp_path / "{00000..00001}.tar", out).succeeded == 2
    assert caption(photos / "*.{jpg,png}", out).succeeded == 4
    assert caption(photos / "{mount,mount}", out).succeeded == 26
    with pytest.raises(RayCaptionError, match="could not be read, such as .*00002.tar"):
        caption(tmp_path / "{00000..00003}.tar", out)
    with pytest.raises(InputError, match="the limit is 100,000"):
        caption(tmp_path / "{0..999999999}.tar", out)


def test_a_list_finds_its_photos_however_they_were_typed(caption, out, tmp_path):
    names = ["cafe\u0301.jpg", "Trip/IMG_1.JPG", "Trip/0042.jpg", "a b.jpg"]
    for name in names:
        files.write_bytes(f"{tmp_path}/{name}", scene_bytes(0))
    listed = write_list(tmp_path / "list.txt", ["caf\xe9.jpg", "trip\\img_1.jpg", "Trip/42", '"a b.jpg"'])
    assert caption(listed, out).succeeded == 4 and caption(listed, out).planned == 0
    assert set(rows(out).index) == {f"{tmp_path}/{name}" for name in names}


def test_an_s3_inventory_is_a_list(caption, bucket, out, tmp_path):
    keys = {"2026/my dog.jpg": "2026/my+dog.jpg", "caf\xe9.jpg": "caf%C3%A9.jpg", "notes.txt": "notes.txt"}
    for key in keys:
        files.write_bytes(f"{bucket}/{key}", scene_bytes(0))
    listed = write_list(tmp_path / "inventory.csv", [f'"{bucket[5:]}","{key}","12"' for key in keys.values()])
    run = caption(listed, out)
    assert (run.succeeded, run.failed, run.skipped) == (2, 0, 1)


def test_the_layouts_of_images_in_parquet(caption, tmp_path):
    def image(number):
        return {"bytes": scene_bytes(number), "path": None}

    def scores(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
        caption(tmp_path / f"{name}.parquet", tmp_path / name)
        return pd.read_parquet(tmp_path / name).score.tolist()

    paths = [{"bytes": None, "path": f"photos/{n}.jpg"} for n in range(3)]
    caption(list(write_photos(tmp_path / "photos", range(3))), tmp_path / "plain")
    plain, three = pytest.approx(rows(tmp_path / "plain").score.tolist(), abs=1e-4), list(map(image, range(3)))
    assert scores("masks", mask=[image(9)] * 3, image=three) == plain
    assert scores("lists", images=[three[:1], [], three[1:]]) == plain
    assert scores("paths", image=pa.array(paths, pa.struct({"bytes": pa.binary(), "path": pa.string()}))) == plain
    assert scores("spark", path=["a", "b", "c"], content=[each["bytes"] for each in three]) == plain
    with pytest.raises(InputError, match="may have its photos in left or right"):
        scores("two", left=three, right=three)


def test_a_tar_header_cannot_ask_for_all_memory(caption, out, tmp_path):
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**40
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(10_240))
    with pytest.raises(RayCaptionError, match="impossible size"):
        caption(tmp_path / "a.tar", out)
