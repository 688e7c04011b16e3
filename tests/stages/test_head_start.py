"""Work that starts before the listing ends gives what a run that waits for it gives."""

import shutil
import threading

import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.batch import job
from ray_caption.sources import listing
from ray_caption.storage import files
from tests.support import local
from tests.support.scenes import scene_bytes, write_dataset, write_photos
from tests.support.shards import write_tar


@pytest.fixture(autouse=True)
def early(monkeypatch):
    monkeypatch.setattr(job, "_HEAD_START_IMAGES", 4)
    monkeypatch.setattr(job, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(listing, "_BATCH_ROWS", 4)


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(30))
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def after_ten_files(monkeypatch, act):
    walk = files.walk_quickly

    def interrupted(*arguments):
        for number, info in enumerate(walk(*arguments)):
            if number == 10:
                act()
            yield info

    monkeypatch.setattr(files, "walk_quickly", interrupted)


def fail():
    raise ConnectionError("the store went away")


def test_listing_and_work_go_on_side_by_side(caption, executor, photos, out, monkeypatch):
    listing_waits, has_worked, seen = threading.Event(), threading.Event(), []

    def wait_for_work():
        listing_waits.set()
        assert has_worked.wait(30)

    def wait_for_listing(blocks):
        seen.append(ray_caption.status(out)["last_run"])
        yield from blocks
        assert listing_waits.wait(30)
        has_worked.set()

    after_ten_files(monkeypatch, wait_for_work)
    executor.tamper = wait_for_listing
    run = caption(photos, out)
    assert (seen[0]["listed"], seen[0]["still_listing"]) == (4, True)
    assert (run.listed, run.planned, run.succeeded, run.still_listing) == (30, 30, 30, False)
    assert len(executor.uris) == len(local.rows_by_name(out)) == 30
    assert len(list(out.glob("*.parquet"))) == 1 and ray_caption.status(out)["complete"]


def test_a_rerun_counts_and_writes_what_it_would_after_a_whole_listing(caption, photos, out, tmp_path, monkeypatch):
    paths = sorted(photos.iterdir())
    for path in paths[1::9]:
        path.write_bytes(b"no image")
    caption(photos, out)
    shutil.copytree(out, tmp_path / "waited")
    for path in paths[2::9]:
        path.write_bytes(scene_bytes(99))
    write_photos(photos, range(30, 40))
    (photos / "broken.jpg").write_bytes(b"no image")
    monkeypatch.setattr("ray_caption.batch.moves._unlisted_sample", lambda plan: [])  # A sample may miss this one:
    paths[20].unlink()

    early = caption([photos, paths[0], photos], out, prune=True)
    monkeypatch.setattr(job, "_HEAD_START_IMAGES", 1000)
    waited = caption([photos, paths[0], photos], tmp_path / "waited", prune=True)
    counts = {"listed", "planned", "succeeded", "failures", "failed_earlier", "vanished", "pruned"}
    assert early.model_dump(include=counts) == waited.model_dump(include=counts)
    assert (early.listed, early.planned, early.failed_earlier, early.pruned) == (40, 14, 4, 1)
    first, second = (
        {name: (row["caption"], row["source_version"]) for name, row in local.rows_by_name(each).items()}
        for each in (out, tmp_path / "waited")
    )
    assert first == second


def test_a_listing_that_fails_later_keeps_the_rows_and_prunes_nothing(caption, executor, photos, out, monkeypatch):
    def stopped_run():
        with monkeypatch.context() as patch, pytest.raises(ConnectionError):
            after_ten_files(patch, fail)
            caption(photos, out, prune=True, max_pruned_share=1)
        assert not ray_caption.status(out)["complete"]
        return len(local.rows_by_name(out))

    kept = stopped_run()
    assert 4 <= kept <= 10 and caption(photos, out).planned == 30 - kept
    assert stopped_run() == len(executor.uris) == 30


@pytest.mark.parametrize("change", [{"overwrite": True}, {"upgrade": True, "beam_size": 1}])
def test_old_rows_give_way_only_to_a_whole_listing(caption, photos, out, monkeypatch, change):
    caption(photos, out)
    before = local.rows_by_name(out)
    after_ten_files(monkeypatch, fail)
    with pytest.raises(ConnectionError):
        caption(photos, out, **change)
    assert local.rows_by_name(out) == before


def test_moved_photos_are_noticed_before_any_is_captioned_again(caption, executor, photos, out, tmp_path):
    caption(photos, out)
    with pytest.raises(InputError, match="moved_from"):
        caption(photos.rename(tmp_path / "elsewhere"), out)
    assert len(executor.uris) == 30


def test_containers_are_never_indexed_beside_the_work(caption, photos, out, monkeypatch):
    write_tar(photos / "z.tar", [(f"in-{n}.jpg", scene_bytes(n)) for n in range(5)])
    threads, members = [], listing.Listing._members

    def noted(*arguments):
        threads.append(threading.current_thread())
        return members(*arguments)

    monkeypatch.setattr(listing.Listing, "_members", noted)
    assert caption(photos, out).succeeded == 35
    assert threads == [threading.current_thread()]


def test_extract_starts_early_too(executor, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_caption.sources.list_formats._BATCH_ROWS", 4)
    ray_caption.prepare(write_dataset(tmp_path / "data", 20, 2), tmp_path / "work")
    passes = []
    executor.tamper = lambda blocks: passes.append(1) or blocks
    run = local.extract(tmp_path / "work", executor, backbone=tiny_backbone)
    assert len(passes) > 1 and run.succeeded == run.listed == len(set(executor.uris)) == len(executor.uris)
    assert local.extract(tmp_path / "work").planned == 0
