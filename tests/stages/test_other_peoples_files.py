"""A file that we did not write is never replaced unasked, and our own are replaced as before."""

import shutil

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import ray_caption
from ray_caption import InputError
from ray_caption.cli.commands import app
from ray_caption.exports.tables import WRITERS
from ray_caption.pages import tallies
from tests.support.scenes import write_dataset, write_photos


@pytest.fixture
def out(caption, tmp_path):
    write_photos(tmp_path / "photos/2025", range(3))
    caption(tmp_path / "photos", tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("format", [*WRITERS, "html"])
def test_an_export_replaces_an_earlier_one_and_nothing_else(out, tmp_path, format):
    ray_caption.prepare(write_dataset(tmp_path / "data", 3, 0), tmp_path / "work")
    (tmp_path / "list.csv").write_text("uri,note\n0.jpg,mine\n")
    (tmp_path / "list.jsonl").write_text('{"uri": "0.jpg", "caption": "mine"}\n')
    part = shutil.copy(next(out.glob("part-*")), tmp_path / "part.parquet")
    for name in ("photos/2025/0.jpg", "list.csv", "list.jsonl", "work/corpus.parquet", part):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match="is not an earlier export.*overwrite=True"):
            ray_caption.export(out, format, tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    assert ray_caption.export(out, format, tmp_path / "list.csv", overwrite=True) == 3
    assert [ray_caption.export(out, format, tmp_path / "list.csv", since=since) for since in (1, None)] == [0, 3]


def test_explain_and_prepare_ask_too(out, tmp_path, tiny_model):
    (tmp_path / "index.html").write_text("<h1>Mine</h1>")
    with pytest.raises(InputError, match="overwrite=True"):
        ray_caption.explain(tmp_path / "photos", tmp_path / "index.html", model=tiny_model)
    for overwrite in (True, False):
        assert ray_caption.explain(tmp_path / "photos", tmp_path / "index.html", model=tiny_model, overwrite=overwrite)
    data = write_dataset(tmp_path / "data", 3, 0)
    for name in ("vocabulary.json", "corpus.parquet"):
        (data / name).write_text('{"mine": 1}')
        with pytest.raises(InputError, match=f"{name} was not written by ray-caption"):
            ray_caption.prepare(data, data)
        for overwrite in (True, False):
            assert ray_caption.prepare(data, data, overwrite=overwrite).captions == 6


def test_the_tree_of_sidecars_mirrors_the_input_and_never_shifts(caption, out, tmp_path):
    def tree():
        ray_caption.export(out, "sidecar", tmp_path / "texts", overwrite=True)
        return sorted(str(path.relative_to(tmp_path / "texts")) for path in tmp_path.glob("texts/**/0.txt"))

    assert tree() == ["2025/0.txt"]
    write_photos(tmp_path / "photos/2026", [0])
    write_photos(tmp_path / "scans", [0])
    caption([tmp_path / "photos", tmp_path / "scans"], out)
    assert tree() == ["2025/0.txt", "2026/0.txt", "__/scans/0.txt"]


def test_no_sidecar_recreates_a_folder_that_is_gone(out, tmp_path, caplog):
    shutil.rmtree(tmp_path / "photos")
    assert ray_caption.export(out, "sidecar") == 0 and not (tmp_path / "photos").exists()
    assert "3 images no longer there" in caplog.text


@pytest.mark.parametrize(("name", "start"), [("x.csv", "uri,caption"), ("x.html", "<!doctype"), ("x.txt", '{"uri"')])
def test_the_suffix_gives_the_format(out, tmp_path, name, start):
    CliRunner().invoke(app, ["export", str(out), "-o", str(tmp_path / name)], catch_exceptions=False)
    assert (tmp_path / name).read_text().startswith(start)


def test_the_gallerys_counts_stay_near_the_truth_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(tallies, "_MOST_KEPT", 4000)
    commonest, distinct = tallies.Commonest(), tallies.Distinct()
    for start in range(0, 100_000, 1000):
        texts = pa.chunked_array([["a dog"] * 7, [str(number) for number in range(start, start + 1000)]])
        commonest.add(texts)
        distinct.add(texts)
    assert commonest.top(1) == [("a dog", 700)] and len(commonest.top(10**6)) <= 4000
    assert int(str(distinct).removeprefix("about ").replace(",", "")) == pytest.approx(100_000, rel=0.06)
