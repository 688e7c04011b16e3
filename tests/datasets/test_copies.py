"""Copies of a photo share a split."""

import pandas as pd

from ray_caption import prepare
from ray_caption.datasets.copies import copies_across_splits
from tests.support.scenes import scene_bytes, write_dataset, write_photos
from tests.support.shards import write_tar


def splits(folder, names):
    (folder / "captions.csv").write_text("image,caption\n" + "".join(f"{name},a dog\n" for name in names))
    prepare(folder / "captions.csv", folder / "work")
    corpus = pd.read_parquet(folder / "work/corpus.parquet")
    return dict(zip(corpus.image_id.str.removeprefix("table/"), corpus.split, strict=True))


def test_a_copy_takes_its_originals_split_and_moves_nothing_else(tmp_path):
    write_photos(tmp_path, range(60))
    before = splits(tmp_path, [f"{number}.jpg" for number in range(60)])
    assert set(before.values()) == {"train", "val", "test"}
    for name in before:
        (tmp_path / f"copy of {name}").write_bytes((tmp_path / name).read_bytes())
    copies = {f"copy of {name}": split for name, split in before.items()}
    assert splits(tmp_path, [*copies, *before]) == before | copies


def test_stated_splits_stay_with_a_warning_and_decide_for_copies_in_a_shard(tmp_path, caplog):
    data = write_dataset(tmp_path / "data", 2, 0, 10)
    (data / "photos/0.jpg").write_bytes(scene_bytes(2))
    members = [
        (f"{n}{suffix}", content)
        for n in range(2, 12)
        for suffix, content in [(".jpg", scene_bytes(n)), (".txt", b"a")]
    ]
    summary = prepare([data, write_tar(tmp_path / "more.tar", members)], tmp_path / "work")
    assert summary.images == {"train": 2, "val": 0, "test": 20}
    assert "copies of 1 photo in different splits" in caplog.text and "photos/0.jpg" in caplog.text


def test_files_that_differ_in_one_byte_are_no_copies(tmp_path):
    for name, first in {"a": b"0", "b": b"1", "c": b"0"}.items():
        (tmp_path / name).write_bytes(first + bytes(5000))
    a, b, c, gone = (str(tmp_path / name) for name in ("a", "b", "c", "gone"))
    assert copies_across_splits({a: "train", b: "test", c: "val", gone: "val"}) == [[a, c]]
