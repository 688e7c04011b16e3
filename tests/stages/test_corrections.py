"""People's captions in an output: how a table gives them, and what they must survive."""

import json
import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor, wait

import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.journal import Entry, Journal
from ray_caption.storage import files, lock
from ray_caption.storage.tables import PartTable
from tests.support.corrections import correct
from tests.support.deliveries import set_captions
from tests.support.local import rows_by_name
from tests.support.scenes import scene_bytes, write_photos
from tests.support.shards import write_tar

OURS = "Zoë with her kite."


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(4))
    return tmp_path / "photos"


@pytest.fixture
def out(caption, photos, tmp_path):
    caption(photos, tmp_path / "out")
    return tmp_path / "out"


def by_people(out):
    return {name: row["caption"] for name, row in rows_by_name(out).items() if row["origin"] != "model"}


def exported(out, capsysbinary, **options):
    capsysbinary.readouterr()
    ray_caption.export(out, **options)
    return {row["file_name"]: row for row in map(json.loads, capsysbinary.readouterr().out.splitlines())}


def test_a_correction_keeps_the_models_caption_and_can_be_undone(out):
    set_captions(out, {}, {"1.jpg": 0.25})
    before = rows_by_name(out)
    assert {row["origin"] for row in before.values()} == {"model"}
    assert correct(out, {"1.jpg": "first try"}).corrected == correct(out, {"1.jpg": OURS}).corrected == 1
    row = rows_by_name(out)["1"]
    assert (row["caption"], row["confidence"], row["origin"], row["photo_changed"]) == (OURS, 1, "person", False)
    assert (row["model_caption"], row["model_confidence"]) == (before["1"]["caption"], 0.25)
    assert correct(out, {"1.jpg": OURS, "2.jpg": OURS}, undo=True).undone == 1
    empty = dict.fromkeys(["model_caption", "model_confidence", "photo_changed"])
    assert rows_by_name(out) == {name: row | empty for name, row in before.items()}


@pytest.mark.parametrize("options", [{}, {"upgrade": True, "max_words": 1}, {"overwrite": True, "max_words": 1}])
def test_it_survives_a_later_run_which_renews_the_models_caption(options, caption, photos, out, tmp_path):
    correct(out, {"1.jpg": OURS})
    caption(photos, out, **options)
    caption(photos, tmp_path / "fresh", **options)
    assert by_people(out) == {"1": OURS}
    assert rows_by_name(out)["1"]["model_caption"] == rows_by_name(tmp_path / "fresh")["1"]["caption"]


def test_it_outlives_a_pruned_row(caption, photos, out, tmp_path):
    correct(out, {"1.jpg": OURS})
    (photos / "1.jpg").rename(tmp_path / "aside")
    assert caption(photos, out, prune=True).pruned == 1
    (tmp_path / "aside").rename(photos / "1.jpg")
    caption(photos, out)
    assert by_people(out) == {"1": OURS}


def test_it_follows_a_move_and_leaves_nothing_for_the_next_photo_there(caption, photos, out, tmp_path):
    correct(out, {"1.jpg": OURS})
    with lock.hold(str(out)):
        correct(out, {"2.jpg": "not in a part yet"})
    shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copy)
    caption(tmp_path / "moved", out, moved_from=str(photos))
    caption([tmp_path / "moved", photos], out, upgrade=True, max_words=1)
    rows = pd.read_parquet(out).query("origin == 'person'").set_index("uri")
    assert rows.caption.to_dict() == {f"{tmp_path}/moved/1.jpg": OURS, f"{tmp_path}/moved/2.jpg": "not in a part yet"}
    assert not rows.photo_changed.any()


def test_a_move_that_is_named_late_still_brings_it_along(caption, photos, out, tmp_path):
    correct(out, {"1.jpg": OURS})
    moved = photos.rename(tmp_path / "moved")
    caption(moved, out, overwrite=True)
    caption(moved, out, moved_from=str(photos))
    assert by_people(out) == {"1": OURS}


def test_only_another_photo_is_flagged(caption, photos, out, caplog):
    correct(out, {"1.jpg": OURS, "2.jpg": "touched"})
    (photos / "1.jpg").write_bytes(scene_bytes(9))
    os.utime(photos / "2.jpg", (5, 5))
    caption(photos, out)
    rows = rows_by_name(out)
    assert (rows["1"]["caption"], rows["1"]["photo_changed"], rows["2"]["photo_changed"]) == (OURS, True, False)
    assert "1 correction whose photo has changed since" in caplog.text
    assert correct(out, {"1.jpg": OURS}).corrected == 1  # Saying it again confirms it.
    assert rows_by_name(out)["1"]["photo_changed"] is False


def test_it_passes_any_cut_and_reaches_every_export(caption, photos, out, tmp_path):
    set_captions(out, {}, dict.fromkeys(os.listdir(photos), 0.0))
    correct(out, {"1.jpg": "Mia with her kite."})
    pd.DataFrame({"path": [photos / "1.jpg"]}).to_csv(tmp_path / "list.csv", index=False)
    for format in ("jsonl", "csv", "coco", "html", "sidecar", "xmp", "webdataset", "huggingface", "parquet"):
        dest = tmp_path / format
        assert ray_caption.export(out, format, dest, min_confidence=1) == 1
        written = b"".join(path.read_bytes() for path in [dest, *dest.rglob("*")] if path.is_file())
        assert b"Mia with her kite." in (
            str(pd.read_parquet(dest).caption).encode() if format == "parquet" else written
        )
    record = json.loads((tmp_path / "huggingface/metadata.jsonl").read_text())
    assert (record["origin"], record["model_id"]) == ("person", None)
    ray_caption.export(out, dest=tmp_path / "joined.csv", join=tmp_path / "list.csv")
    assert pd.read_csv(tmp_path / "joined.csv").caption_model_id.tolist() == ["person"]
    assert ray_caption.status(out)["doubtful"] == 3


def test_an_export_of_the_latest_changes_has_it(caption, photos, out, capsysbinary):
    correct(out, {"1.jpg": OURS})
    assert list(exported(out, capsysbinary, since=1)) == ["1.jpg"]
    caption(photos, out)
    assert exported(out, capsysbinary, since=2) == {}


def test_one_made_during_a_job_is_exported_at_once_and_stored_at_its_end(caption, executor, photos, out, capsysbinary):
    def correcting(blocks):
        correct(out, {"1.jpg": OURS})
        assert exported(out, capsysbinary)["1.jpg"]["caption"] == OURS and by_people(out) == {}
        yield from blocks

    executor.tamper = correcting
    caption(photos, out, upgrade=True, max_words=1)
    assert by_people(out) == {"1": OURS}


def test_a_job_waits_while_a_correction_is_written_into_the_parts(caption, photos, out, monkeypatch):
    real, jobs = PartTable.write_part, []

    def slowly(*arguments):
        if not jobs:
            jobs.append(pool.submit(caption, photos, out))
            assert not wait(jobs, timeout=1).done
        real(*arguments)

    monkeypatch.setattr(PartTable, "write_part", slowly)
    with ThreadPoolExecutor(1) as pool:
        correct(out, {"1.jpg": OURS})
    assert jobs[0].result().planned == 0 and by_people(out) == {"1": OURS}


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_while_the_parts_are_written_loses_neither_caption(writes, caption, photos, out, tmp_path, monkeypatch):
    write_photos(photos, [4])
    caption(photos, out)
    before, real, left = rows_by_name(out), PartTable.write_part, iter(range(writes))

    def dying(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PartTable, "write_part", dying)
        correct(out, {"1.jpg": OURS, "4.jpg": OURS})
    caption(photos.rename(tmp_path / "moved"), out, moved_from=str(photos))
    assert by_people(out) == {"1": OURS, "4": OURS}
    assert [rows_by_name(out)[name]["model_caption"] for name in "14"] == [before[name]["caption"] for name in "14"]


def test_rows_that_fit_no_photo_or_several_are_named_and_the_others_taken(caption, photos, tmp_path):
    write_photos(photos / "more", [1, 7])
    (photos / "Été.jpg").write_bytes(scene_bytes(5))
    (photos / "broken.jpg").touch()
    write_tar(photos / "a.tar", [("inner/8.jpg", scene_bytes(8))])
    caption(photos, tmp_path / "out")
    taken = ["more\\1.jpg", "photos/0.jpg", "7", unicodedata.normalize("NFD", "été.JPG"), "inner/8.jpg", "broken.jpg"]
    names = [*taken, "1.jpg", "9.jpg", "elsewhere/2.jpg", "3.jpg", photos / "3.jpg"]
    summary = correct(tmp_path / "out", {name: f"of {name}" for name in names})
    assert (summary.ambiguous, summary.conflicting) == (["1.jpg"], ["3.jpg"])
    assert summary.unmatched == ["9.jpg", "elsewhere/2.jpg"]
    rows = pd.read_parquet(tmp_path / "out").query("origin == 'person'")
    paths = [f"{photos}/{name}" for name in ("more/1.jpg", "0.jpg", "more/7.jpg", "Été.jpg")]
    paths += [f"tar://inner/8.jpg::{photos}/a.tar", f"{photos}/broken.jpg"]
    assert rows.set_index("uri").caption.to_dict() == {uri: f"of {n}" for uri, n in zip(paths, taken, strict=True)}
    with pytest.raises(InputError, match="names no photo of .* it has 9.jpg"):
        correct(tmp_path / "out", {"9.jpg": OURS})


@pytest.mark.parametrize("join", [False, True])
def test_of_an_edited_export_only_the_edits_count(join, caption, photos, out, tmp_path):
    def edit(text):
        rows = pd.read_csv(sheet)
        rows.loc[rows.iloc[:, 0].str.endswith("1.jpg"), "caption"] = text
        rows.to_csv(sheet, index=False)
        return ray_caption.correct(out, sheet)

    set_captions(out, {"0.jpg": "=a formula"})
    correct(out, {"2.jpg": "an early try"})
    sheet, listed = tmp_path / "sheet.csv", tmp_path / "list.csv"
    pd.DataFrame({"path": sorted(photos.iterdir())}).to_csv(listed, index=False)
    ray_caption.export(out, dest=sheet, sentence_case=True, join=listed if join else None)
    correct(out, {"2.jpg": "made after the export", "3.jpg": "this one too"})
    summary = edit(OURS)
    assert (summary.corrected, summary.unchanged) == (1, 3)
    assert by_people(out) == {"1": OURS, "2": "made after the export", "3": "this one too"}


@pytest.mark.parametrize("joins", [1, 2])
def test_a_catalogues_own_captions_do_not_pass_for_edits(joins, photos, out, tmp_path):
    sheet = tmp_path / "catalogue.csv"
    pd.DataFrame({"path": sorted(photos.iterdir()), "caption": "the shop's text"}).to_csv(sheet, index=False)
    for number in range(joins):
        ray_caption.export(out, dest=tmp_path / f"{number}.csv", join=sheet)
        sheet = tmp_path / f"{number}.csv"
    rows = pd.read_csv(sheet)
    rows.loc[1, "generated_" * joins + "caption"] = OURS
    rows.to_csv(sheet, index=False)
    assert ray_caption.correct(out, sheet).corrected == 1
    assert by_people(out) == {"1": OURS}


def test_an_export_from_before_an_upgrade_does_not_pass_for_peoples_captions(caption, photos, out, tmp_path):
    set_captions(out, dict.fromkeys(os.listdir(photos), "what the first model wrote"))
    ray_caption.export(out, dest=tmp_path / "sheet.csv")
    caption(photos, out, upgrade=True, max_words=1)
    assert len(ray_caption.correct(out, tmp_path / "sheet.csv").outdated) == 4
    assert by_people(out) == {}


def test_a_lists_own_origin_stays(caption, photos, tmp_path):
    pd.DataFrame({"path": sorted(photos.iterdir()), "origin": "Peru"}).to_csv(tmp_path / "list.csv", index=False)
    caption(tmp_path / "list.csv", tmp_path / "out")
    correct(tmp_path / "out", {"1.jpg": OURS})
    row = rows_by_name(tmp_path / "out")["1"]
    assert (row["origin"], row["caption_origin"], row["caption"]) == ("Peru", "person", OURS)


def test_in_s3(caption, photos, bucket, capsysbinary):
    caption(photos, f"{bucket}/out")
    correct(f"{bucket}/out", {"1.jpg": OURS})
    files.delete_folder(f"{bucket}/out/_review")  # So that only the part can have it.
    assert exported(f"{bucket}/out", capsysbinary)["1.jpg"]["caption"] == OURS


def test_writers_that_merge_the_journals_files_lose_nothing(tmp_path):
    def write(writer):
        journal = Journal(str(tmp_path))
        for number in range(50):
            journal.add([Entry("correction", f"{writer}/{number}", "text"), Entry("correction", writer, str(number))])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    latest = Journal(str(tmp_path)).latest("correction")
    assert len(latest) == 153 and [latest[writer].caption for writer in "abc"] == ["49"] * 3
    assert len(os.listdir(tmp_path / "_review")) < 40


def test_prepare_tells_peoples_captions_from_the_models(caption, photos, out, tmp_path):
    def prepare(**settings):
        summary = ray_caption.prepare(out, tmp_path / "work", min_count=1, **settings)
        corpus = pd.read_parquet(tmp_path / "work/corpus.parquet")
        return summary, {
            os.path.basename(row.uri): (row.image_id, row.split, *row.captions) for row in corpus.itertuples()
        }

    set_captions(out, dict.fromkeys(os.listdir(photos), "by the model"))
    _, before = prepare()
    with pytest.raises(InputError, match="has no corrections"):
        prepare(only_corrections=True)
    correct(out, {"1.jpg": OURS, "2.jpg": "of the earlier photo"})
    (photos / "2.jpg").write_bytes(scene_bytes(9))
    caption(photos, out)
    with lock.hold(str(out)):
        correct(out, {"3.jpg": "not in a part yet"})
    peoples = {"1.jpg": (*before["1.jpg"][:2], OURS), "3.jpg": (*before["3.jpg"][:2], "not in a part yet")}

    summary, corpus = prepare()
    assert corpus == peoples | {"0.jpg": before["0.jpg"]}
    assert (summary.corrections, len(summary.teachers)) == (2, 1)
    assert summary.dropped == {"changed since their correction": 1}
    summary, corpus = prepare(only_corrections=True)
    assert (corpus, summary.corrections, summary.teachers) == (peoples, 2, [])
