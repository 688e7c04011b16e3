import csv
import json
import os

import pandas as pd
import pytest

from ray_caption import InputError, export
from tests.support.scenes import scene_bytes, write_photos
from tests.support.shards import write_tar


@pytest.fixture
def out(caption, tmp_path):
    folder = tmp_path / "photos"
    write_photos(folder, [1, 2])
    write_photos(folder / "inner", [3])
    for number, name in enumerate(["1.png", "=1+1.jpg", "000000000042.jpg"], 4):
        (folder / name).write_bytes(scene_bytes(number))
    (folder / "bad.jpg").touch()
    caption(folder, tmp_path / "out")
    return tmp_path / "out"


def captions(out):
    return pd.read_parquet(out).set_index("uri").caption.dropna().to_dict()


def test_table_formats_hold_every_row(out, tmp_path):
    readers = {"jsonl": lambda path: pd.read_json(path, lines=True), "csv": pd.read_csv, "parquet": pd.read_parquet}
    for format, read in readers.items():
        assert export(out, format, tmp_path / "exported") == 7
        table = read(tmp_path / "exported")
        assert table.set_index("uri").caption.dropna().to_dict() == captions(out)
        assert table.error_kind.dropna().tolist() == ["corrupt"]


def test_coco_results_go_to_standard_output(out, capsys, tmp_path):
    assert export(out, "coco") == 6
    expected = captions(out)
    expected[42] = expected.pop(str(tmp_path / "photos/000000000042.jpg"))
    assert {entry["image_id"]: entry["caption"] for entry in json.loads(capsys.readouterr().out)} == expected


def test_csv_text_never_becomes_a_formula(caption, tmp_path, caplog):
    (tmp_path / "=1+1.jpg").write_bytes(scene_bytes(0))
    (tmp_path / "list.csv").write_text("path,@name,note\n=1+1.jpg,=1+1.jpg,-2+3\n")
    caption(tmp_path / "list.csv", tmp_path / "out")
    export(tmp_path / "out", "csv", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["uri"], row["'@name"], row["note"]) == (str(tmp_path / "=1+1.jpg"), "'=1+1.jpg", "'-2+3")
    assert float(row["score"]) < 0
    assert "put a ' before 3 cells" in caplog.text


def test_since_gives_only_what_later_runs_wrote(caption, out, tmp_path):
    (first,) = set(pd.read_parquet(out).run_id)
    changed = write_photos(tmp_path / "photos", [2, 9])
    (tmp_path / "photos/2.jpg").write_bytes(scene_bytes(8))
    caption(tmp_path / "photos", out)
    for since in (first, 1):
        export(out, "parquet", tmp_path / "new.parquet", since=since)
        assert set(pd.read_parquet(tmp_path / "new.parquet").uri) == set(changed)
    assert export(out, "parquet", tmp_path / "new.parquet", since=2) == 0
    with pytest.raises(InputError, match=f"no run 7.*{first}"):
        export(out, "jsonl", since=7)


def test_sidecars_lose_no_caption_and_overwrite_nothing_unasked(out, tmp_path, caplog):
    folder, expected = tmp_path / "photos", captions(out)
    (folder / "2.txt").write_text("mine")
    assert export(out, "sidecar") == 5
    assert (folder / "2.txt").read_text() == "mine"
    assert "overwrite=True" in caplog.text
    assert export(out, "sidecar", overwrite=True) == 6
    for text, image in {
        "1.jpg.txt": "1.jpg",
        "1.png.txt": "1.png",
        "2.txt": "2.jpg",
        "inner/3.txt": "inner/3.jpg",
    }.items():
        assert (folder / text).read_text() == expected[str(folder / image)] + "\n"
    export(out, "sidecar", tmp_path / "texts")
    assert (tmp_path / "texts/inner/3.txt").read_text() == (folder / "inner/3.txt").read_text()


def test_sidecars_of_a_shard_stay_inside_their_folder(caption, tmp_path):
    write_tar(tmp_path / "a.tar", [("../../../up.jpg", scene_bytes(0)), ("/root.jpg", scene_bytes(1))])
    caption(tmp_path / "a.tar", tmp_path / "out")
    with pytest.raises(InputError, match="Name a folder in `dest`"):
        export(tmp_path / "out", "sidecar")
    export(tmp_path / "out", "sidecar", tmp_path / "texts")
    assert sorted(path.name for path in (tmp_path / "texts/a.tar").rglob("*.txt")) == ["root.txt", "up.txt"]


def test_a_pipe_is_written_to_and_not_replaced(out, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        export(out, "jsonl", tmp_path / "pipe")
        assert len(pipe.read().splitlines()) == 7


def test_mistakes(out, tmp_path):
    for arguments, message in [
        ((out, "xml"), "no format xml"),
        ((out, "parquet"), "`dest`"),
        ((out, "parquet", out / "all.parquet"), "inside the output"),
        ((tmp_path, "csv"), "not a caption output"),
    ]:
        with pytest.raises(InputError, match=message):
            export(*arguments)
