"""Every image gets exactly one row, whatever happens between and during runs."""

import functools
import json
import os
import shutil

import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError, RayCaptionError, TemporaryError
from ray_caption.artifacts import caption_output
from ray_caption.artifacts.corrections import CaptionTable
from ray_caption.storage import files, lock
from tests.support import local
from tests.support.scenes import scene_bytes, write_photos
from tests.support.tiny import write_model


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(20))
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def other_model(tmp_path, tiny_backbone):
    return write_model(tmp_path / "other", tiny_backbone, seed=1)


def rows(out):
    return pd.read_parquet(out).set_index("uri").sort_index()


def fail_after(count, error):
    def tamper(blocks):
        for _ in range(count):
            yield next(blocks)
        raise error

    return tamper


def test_the_columns(caption, photos, out):
    run = caption(photos, out, alternatives=2, beam_size=4)
    table = pd.read_parquet(out)
    expected = "uri caption score topics alternatives error error_kind source_version model_id run_id confidence"
    assert list(table.columns) == [*expected.split(), "origin"]
    assert sorted(table.uri) == sorted(map(str, photos.iterdir()))
    assert table.caption.nunique() > 1
    assert table.error.isna().all()
    assert (table.score < 0).all()
    assert set(table.topics.map(len)) == {2}
    assert table.alternatives.map(len).max() == 2
    assert all(row.caption not in list(row.alternatives) for row in table.itertuples())
    assert set(table.run_id) == {run.run_id}


def test_a_rerun_does_only_new_and_changed_photos(caption, executor, photos, out):
    caption(photos, out)
    before = rows(out)
    added = write_photos(photos, range(20, 30))
    (photos / "3.jpg").write_bytes(scene_bytes(4))
    executor.uris.clear()
    caption(photos, out)
    after = rows(out)
    assert sorted(executor.uris) == sorted([*added, str(photos / "3.jpg")])
    assert len(after) == len(set(after.index)) == 30
    assert after.score[str(photos / "3.jpg")] == pytest.approx(before.score[str(photos / "4.jpg")], abs=1e-3)
    assert caption(photos, out).planned == 0


def test_another_spelling_of_the_input_is_the_same_input(caption, photos, out, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(photos)
    monkeypatch.chdir(tmp_path)
    caption(["photos/", "link", "./link/../photos/1.jpg", "photos/1*.jpg"], out)
    assert sorted(rows(out).index) == sorted(map(str, photos.iterdir()))


def test_an_interrupted_job_keeps_its_work(caption, executor, photos, out):
    executor.tamper = fail_after(2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        caption(photos, out, batch_size=4)
    assert len(rows(out)) == 8
    assert [ray_caption.status(out)[key] for key in ("state", "rows", "left")] == ["stopped", 8, 12]
    executor.tamper = lambda blocks: blocks
    assert caption(photos, out).planned == 12
    assert len(rows(out)) == len(set(rows(out).index)) == 20


@pytest.mark.parametrize(
    "tamper",
    [
        lambda blocks: (copy for block in blocks for copy in (block.slice(1), block)),
        lambda blocks: (block for number, block in enumerate(blocks) if number != 1),
        fail_after(1, TemporaryError("A node was lost.")),
    ],
    ids=["repeated", "dropped", "cut short"],
)
def test_blocks_that_ray_repeats_or_loses(caption, executor, photos, out, tamper):
    executor.tamper = tamper
    assert caption(photos, out, batch_size=4).succeeded == 20
    assert len(rows(out)) == len(set(rows(out).index)) == 20


def test_a_job_that_gets_nowhere_gives_up(caption, executor, photos, out):
    executor.tamper = fail_after(0, TemporaryError("A node was lost."))
    with pytest.raises(TemporaryError, match="no progress"):
        caption(photos, out)


def test_no_commit_ever_shows_an_image_twice_or_loses_one(caption, photos, out, other_model, monkeypatch):
    monkeypatch.setattr(caption_output, "CaptionTable", functools.partial(CaptionTable, rows_per_part=6))
    caption(photos, out, batch_size=3, commit_seconds=0)
    assert len(list(out.glob("part-*"))) == 4
    seen, write = [], files.write_bytes

    def write_and_look(path, data):
        write(path, data)
        seen.append(rows(out))

    monkeypatch.setattr(files, "write_bytes", write_and_look)
    caption(photos, out, model=other_model, upgrade=True, batch_size=4, commit_seconds=0)
    assert all(len(table) == len(set(table.index)) == 20 for table in seen)
    assert {table.model_id.nunique() for table in seen} == {1, 2}


def test_other_settings_are_refused_by_name(caption, photos, out, other_model):
    caption(photos, out)
    with pytest.raises(InputError, match="made with beam size 3, not 5.*upgrade=True.*overwrite=True"):
        caption(photos, out, beam_size=5)
    with pytest.raises(InputError, match=r"made with model \w{16} \(\S+\), not \w{16} \(\S+other\)"):
        caption(photos, out, model=other_model)
    assert caption(photos, out, workers=7, batch_size=3).planned == 0


def test_an_output_keeps_its_model_when_the_starter_changes(
    executor, photos, out, tiny_model, other_model, monkeypatch, caplog
):
    caplog.set_level("INFO", "ray_caption")
    monkeypatch.setattr("ray_caption.captioners.choice.STARTER_MODEL", str(other_model))
    local.caption(photos, out, beam_size=2)
    (first,) = set(rows(out).model_id)
    assert local.caption(photos, out).planned == 0 and "earlier starter" not in caplog.text
    shutil.rmtree(other_model)
    monkeypatch.setattr("ray_caption.captioners.choice.STARTER_MODEL", str(tiny_model))
    write_photos(photos, [20])
    assert local.caption(photos, out).succeeded == 1 and "earlier starter" in caplog.text
    assert set(rows(out).model_id) == {first}
    assert local.caption(photos, out, upgrade=True).succeeded == 21
    assert first not in set(rows(out).model_id)
    assert json.loads((out / "_captions.json").read_text())["decoding"]["beam_size"] == 2


def test_an_upgrade_resumes(caption, executor, photos, out):
    caption(photos, out)
    executor.tamper = fail_after(1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        caption(photos, out, beam_size=1, upgrade=True, batch_size=8)
    assert ray_caption.status(out)["awaiting_upgrade"] == 12
    executor.tamper = lambda blocks: blocks
    assert caption(photos, out, beam_size=1, upgrade=True).planned == 12
    assert caption(photos, out, beam_size=1, upgrade=True).planned == 0


def test_other_peoples_files_survive_overwrite(caption, photos, out):
    out.mkdir()
    strangers = [out / "notes.txt", out / "part-00000.parquet"]
    for path in strangers:
        path.write_text("mine")
    caption(photos, out)
    assert caption(photos, out, beam_size=1, overwrite=True).planned == 20
    assert [path.read_text() for path in strangers] == ["mine", "mine"]
    assert ray_caption.status(out)["rows"] == 20


def test_overwrite_with_bad_input_deletes_nothing(caption, photos, out, tmp_path):
    caption(photos, out)
    (tmp_path / "empty").mkdir()
    for mistake in ("empty", "phtoos", "photos/*.png"):
        with pytest.raises(InputError, match="does not exist|No images"):
            caption(tmp_path / mistake, out, overwrite=True)
    assert len(rows(out)) == 20


def test_vanished_photos_are_counted_and_pruned_on_request(caption, photos, out, tmp_path):
    write_photos(tmp_path / "photos2", range(2))
    caption([photos, tmp_path / "photos2"], out)
    (photos / "0.jpg").unlink()
    assert (caption(photos, out).vanished, len(rows(out))) == (1, 22)
    assert caption(photos, out, prune=True).pruned == 1
    assert len(rows(out)) == 21
    assert str(photos / "0.jpg") not in rows(out).index


def test_nothing_is_pruned_after_a_partial_listing(caption, photos, out, monkeypatch, caplog):
    write_photos(photos / "private", range(3))
    caption(photos, out)
    listdir = os.listdir

    def refuse(path):  # Permissions would not stop a test that runs as root.
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(RayCaptionError, match="The rest is done, but 1 path could not be read"):
        caption(photos, out, prune=True)
    assert len(rows(out)) == 23
    assert caption(photos, out, prune=True, exclude="private").pruned == 0
    assert "private: Permission denied" in caplog.text
    with pytest.raises(InputError, match="`limit`"):
        caption(photos, out, prune=True, limit=2)


def test_a_trial_run_counts_towards_the_full_one(caption, photos, out):
    assert caption(photos, out, limit=5).succeeded == 5
    assert caption(photos, out, limit=5).planned == 0
    assert caption(photos, out).succeeded == 15


def test_a_second_job_is_refused_while_the_first_lives(caption, photos, out):
    caption(photos, out)
    with lock.hold(str(out)):
        assert ray_caption.status(out)["state"] == "running"
        with pytest.raises(InputError, match="Another job is writing"):
            caption(photos, out)
    assert ray_caption.status(out)["state"] == "finished"


def test_passing_failures_are_retried_and_spare_older_rows(caption, photos, out, monkeypatch):
    caption(photos, out)
    before = rows(out)
    (photos / "3.jpg").write_bytes(scene_bytes(4))
    write_photos(photos, [20, 21])
    read = files.read

    def outage(path, limit=None):
        if path.endswith(".jpg"):
            raise ConnectionError("no route")
        return read(path, limit)

    with monkeypatch.context() as patch, pytest.raises(TemporaryError, match="3 of the requests failed"):
        patch.setattr(files, "read", outage)
        caption(photos, out)
    assert rows(out).error_kind.value_counts().to_dict() == {"unreachable": 2}
    assert rows(out).caption[before.index].equals(before.caption)
    assert caption(photos, out).succeeded == 3
    assert rows(out).error.isna().all()


def test_a_worker_without_the_input_spoils_nothing(caption, executor, photos, out, tmp_path):
    def unmounted(blocks):
        photos.rename(tmp_path / "away")
        yield from blocks
        (tmp_path / "away").rename(photos)

    caption(photos, out)
    write_photos(photos, [20])
    executor.tamper = unmounted
    with pytest.raises(RayCaptionError, match="missing"):
        caption(photos, out, beam_size=1, upgrade=True)
    assert rows(out).caption.count() == 20
    executor.tamper = lambda blocks: blocks
    assert caption(photos, out).succeeded == 21


def test_prune_spares_what_a_folder_would_never_list(caption, photos, out):
    (photos / ".3f9a").write_bytes(scene_bytes(0))
    caption(photos / ".3f9a", out)
    assert caption(photos, out, prune=True).pruned == 0


def test_lasting_failures_are_retried_only_on_request(caption, photos, out):
    (photos / "big.jpg").write_bytes(scene_bytes(0) + bytes(5000))
    assert caption(photos, out, max_bytes=4000).failures == {"too_large": 1}
    assert caption(photos, out).planned == 0
    assert caption(photos, out, retry_failed=True).succeeded == 1
    assert rows(out).error.isna().all()


def test_mass_failure_stops_the_job_with_its_cause(caption, photos, out):
    for number in range(400):
        (photos / f"bad{number}.jpg").write_text("<html>Forbidden</html>")
    with pytest.raises(RayCaptionError, match="commonest cause is corrupt.*HTML") as raised:
        caption(photos, out)
    assert raised.value.exit_status == 1
    assert len(rows(out)) == 128
    caption(photos, out, max_failed_share=1)
    assert caption(photos, out, retry_failed=True).failed == 400
