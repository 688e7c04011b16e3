"""Whole jobs on lists and archives as they really come."""

import imagecodecs
import numpy as np
import pandas as pd
import pytest

from ray_caption import InputError
from ray_caption.sources.uris import image_name
from tests.support.scenes import draw_scene, scene_bytes, write_photos
from tests.support.shards import write_tar, zip_bytes


@pytest.mark.parametrize("name", ["export.zip", "export.tar"])
def test_each_file_of_an_archive_is_tried_or_counted_in_a_rerun_too(caption, tmp_path, name):
    jpeg_xl = bytes(imagecodecs.jpegxl_encode(np.asarray(draw_scene(2)[0]), effort=1))
    members = {"0.jpg": scene_bytes(0), "3f2a": scene_bytes(1), "2.jxl": jpeg_xl, "more.zip": b"PK", "a.csv": b"a"}
    path = write_tar(tmp_path / name, members.items())
    if "zip" in name:
        path.write_bytes(zip_bytes({member.encode(): data for member, data in members.items()}))
    for succeeded in (3, 0):
        run = caption(path, tmp_path / "out")
        assert (run.succeeded, run.listed, run.skipped_by_reason) == (succeeded, 3, {".zip": 1, ".csv": 1})


def test_an_empty_shard_is_counted(caption, tmp_path):
    (tmp_path / "shards").mkdir()
    write_tar(tmp_path / "shards/0.tar", [("0.jpg", scene_bytes(0)), ("0.json", b"{}")])
    write_tar(tmp_path / "shards/1.tar", [])
    run = caption(tmp_path / "shards", tmp_path / "out")
    assert (run.state, run.succeeded, run.skipped_by_reason) == ("finished", 1, {"without images inside": 1})


def test_a_folder_of_lists_with_a_chosen_column(caption, tmp_path):
    write_photos(tmp_path / "photos", range(3))
    (tmp_path / "lists").mkdir()
    for sku, cell in {"a": "../photos/0.jpg|../photos/1.jpg", "b": "../photos/2.jpg"}.items():
        (tmp_path / f"lists/{sku}.csv").write_text(f"path,gallery\nshoes/{sku},{cell}\n")
    assert caption(tmp_path / "lists", tmp_path / "out", image_column="gallery").succeeded == 3
    rows = pd.read_parquet(tmp_path / "out")
    expected = {"0.jpg": "shoes/a", "1.jpg": "shoes/a", "2.jpg": "shoes/b"}
    assert dict(zip(map(image_name, rows.uri), rows.path, strict=True)) == expected


def test_a_rerun_that_forgets_its_column_of_photos_changes_nothing(caption, tmp_path):
    write_photos(tmp_path, range(2))
    (tmp_path / "list.csv").write_text("path,retouched\n0.jpg,1.jpg\n")
    caption(tmp_path / "list.csv", tmp_path / "out", image_column="retouched")
    with pytest.raises(InputError, match="`image_column`"):
        caption(tmp_path / "list.csv", tmp_path / "out", prune=True)
    assert list(pd.read_parquet(tmp_path / "out").uri) == [str(tmp_path / "1.jpg")]
