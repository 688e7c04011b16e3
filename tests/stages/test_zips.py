import zipfile

import pandas as pd
import pytest

from ray_caption import RayCaptionError
from ray_caption.sources.uris import parse_uri
from tests.support.scenes import scene_bytes, write_photos


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "a", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def kinds(output):
    rows = pd.read_parquet(output)
    return {parse_uri(uri).member: kind for uri, kind in zip(rows.uri, rows.error_kind.fillna(""), strict=True)}


def test_a_zip_beside_photos_is_read_only_when_it_is_asked_for(caption, tmp_path):
    write_photos(tmp_path / "photos", [0])
    members = {"a/0.jpg": scene_bytes(0), "__MACOSX/a/._0.jpg": b"x", "a/": b"", "é::1.JPG": scene_bytes(1)}
    write_zip(tmp_path / "photos/backup.ZIP", members)
    first = caption(tmp_path / "photos", tmp_path / "out")
    assert (first.succeeded, first.skipped_by_reason) == (1, {".zip": 1})
    assert caption(tmp_path / "photos/*.ZIP", tmp_path / "out").succeeded == 2
    assert kinds(tmp_path / "out") == {"": "", "a/0.jpg": "", "é::1.JPG": ""}
    assert pd.read_parquet(tmp_path / "out").score.round(3).nunique() == 2


def test_a_bad_member_costs_only_its_own_row(caption, tmp_path):
    path = write_zip(
        tmp_path / "a.zip", {"flipped.jpg": scene_bytes(0), "good.jpg": scene_bytes(1)}, zipfile.ZIP_STORED
    )
    write_zip(path, {"huge.jpg": bytes(10**7), "last.jpg": scene_bytes(2)})
    write_zip(path, {"bzip2.jpg": scene_bytes(3)}, zipfile.ZIP_BZIP2)
    path.write_bytes(path.read_bytes().replace(b"JFIF", b"JFIG", 1))
    caption(path, tmp_path / "out", max_bytes=10**6)
    expected = {
        "flipped.jpg": "corrupt",
        "good.jpg": "",
        "huge.jpg": "too_large",
        "last.jpg": "",
        "bzip2.jpg": "corrupt",
    }
    assert kinds(tmp_path / "out") == expected
    assert caption(path, tmp_path / "out", max_bytes=10**6).planned == 0


def test_a_cut_zip_is_reported_and_costs_no_caption(caption, tmp_path):
    path = write_zip(tmp_path / "a.zip", {f"{number}.jpg": scene_bytes(number) for number in range(3)})
    caption(path, tmp_path / "out")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(RayCaptionError, match="not a whole zip archive"):
        caption(path, tmp_path / "out", prune=True)
    assert pd.read_parquet(tmp_path / "out").caption.count() == 3


def test_a_list_may_name_members(caption, tmp_path):
    write_zip(tmp_path / "a.zip", {f"{number}.jpg": scene_bytes(number) for number in range(3)})
    (tmp_path / "list.txt").write_text("zip://2.jpg::a.zip\nzip://gone.jpg::a.zip\nzip://0.jpg::a.zip\n")
    caption(tmp_path / "list.txt", tmp_path / "out")
    assert kinds(tmp_path / "out") == {"0.jpg": "", "2.jpg": "", "gone.jpg": "missing"}
