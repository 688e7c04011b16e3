"""A column that a captioner declares reaches the output, the exports and the captioner classes."""

import csv
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_caption
from ray_caption import BatchCaptioner, Caption, Captioner, InputError
from ray_caption.captioners.predictors import CaptionPredictor
from ray_caption.captioners.prompted.base import Reply
from ray_caption.captioners.prompted.own import OwnCaptioner
from ray_caption.captioners.trained import TrainedCaptioner
from ray_caption.storage.tables import PartTable
from tests.support import local
from tests.support.local import rows_by_name
from tests.support.scenes import scene_bytes, write_photos, write_strips

WORDS = pa.field("words", pa.list_(pa.string()))
LETTERS = pa.field("letters", pa.float32())
SIZE = pa.field("size", pa.struct({"bytes": pa.int64()}))
WEIGHER = f"python:{__name__}:Weigher"


class Weigher:
    """Only a name: `weigher` gives it its answers."""


@pytest.fixture
def declare(monkeypatch):
    """From the call on, a trained model also gives each caption's words, and its number of letters."""
    columns, predict = TrainedCaptioner.columns.fget, CaptionPredictor.__call__

    def start(declared=(WORDS, LETTERS)):
        def with_declared(*arguments):
            found = predict(*arguments)
            texts = found["caption"].to_pylist()
            values = {"words": pa.array(map(str.split, texts), WORDS.type), "letters": pa.array(map(len, texts))}
            return found | values if declared else found

        monkeypatch.setattr(TrainedCaptioner, "columns", property(lambda self: [*columns(self), *declared]))
        monkeypatch.setattr(CaptionPredictor, "__call__", with_declared)

    return start


@pytest.fixture
def weigher(monkeypatch):
    """A prompted model that declares the column `size`."""

    def answer(jpegs, prompts):
        return [Reply(Caption("Weighed.", extra={"size": {"bytes": len(jpeg)}})) for jpeg in jpegs]

    monkeypatch.setattr(OwnCaptioner, "columns", [SIZE])
    monkeypatch.setattr(OwnCaptioner, "answerer", lambda self, device: answer)
    return WEIGHER


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(3))
    return tmp_path / "photos"


def exported(out, suffix):
    path = out.parent / f"export.{suffix}"
    ray_caption.export(out, dest=path)
    if suffix == "parquet":
        return pq.read_table(path).to_pylist()
    lines = path.read_text().splitlines()
    return list(csv.DictReader(lines) if suffix == "csv" else map(json.loads, lines))


def test_it_reaches_the_output_and_each_table_format(declare, caption, photos, out):
    declare()
    (photos / "bad.jpg").touch()
    caption(photos, out)
    assert pq.read_table(out).schema.field("letters").type == pa.float32()
    for rows in (rows_by_name(out).values(), exported(out, "parquet"), exported(out, "jsonl")):
        assert [row["words"] for row in rows] == [row["caption"] and row["caption"].split() for row in rows]
        assert sum(row["letters"] is None for row in rows) == 1
    good = [row for row in exported(out, "csv") if not row["error"]]
    assert len(good) == 3 and all(json.loads(row["words"]) == row["caption"].split() for row in good)


def test_it_reaches_the_captioner_classes(declare, tiny_model):
    declare()
    found = Captioner(tiny_model).caption(scene_bytes(0))
    assert found.extra == {"words": found.text.split(), "letters": len(found.text)}
    batch = BatchCaptioner(tiny_model)({"image": [scene_bytes(0), b"no image"], "Words": ["mine", "too"]})
    assert (batch["Words"], batch["caption_words"]) == (["mine", "too"], [found.text.split(), []])
    assert batch["letters"][0] == len(found.text) and math.isnan(batch["letters"][1])


def test_an_older_output_gains_it_with_no_row_done_again(declare, caption, executor, photos, out):
    caption(photos, out)
    before = rows_by_name(out)
    declare()
    write_photos(photos, [3])
    caption(photos, out)
    after = rows_by_name(out)
    assert len(executor.uris) == 4 and after["3"]["words"] == after["3"]["caption"].split()
    assert all(after[name] == row | {"words": None, "letters": None} for name, row in before.items())
    assert [row["words"] for row in exported(out, "jsonl")] == [None, None, None, after["3"]["words"]]


def test_a_kill_while_the_parts_gain_it_is_mended_by_the_next_run(declare, caption, photos, out, monkeypatch):
    for limit in (1, 2, 3):
        caption(photos, out, limit=limit)
    before, write, written = exported(out, "jsonl"), PartTable.write_part, []

    def write_only_one(*arguments):
        if written:
            raise KeyboardInterrupt
        written.append(write(*arguments))

    declare()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PartTable, "write_part", write_only_one)
        caption(photos, out)
    assert exported(out, "jsonl") == before
    assert caption(photos, out).planned == 0
    assert ["words" in pq.read_schema(part).names for part in out.glob("*.parquet")] == [True] * 3


def test_a_list_keeps_its_column_of_the_same_name(declare, caption, photos, out, tmp_path):
    (tmp_path / "list.csv").write_text("uri,words\nphotos/0.jpg,mine\nphotos/1.jpg,too\n")
    caption(tmp_path / "list.csv", out, limit=1)
    declare()
    caption(tmp_path / "list.csv", out)
    caption(photos, out)
    rows = exported(out, "jsonl")
    assert [row["words"] for row in rows] == ["mine", "too", None]
    assert [row["caption_words"] for row in rows] == [None, *(row["caption"].split() for row in rows[1:])]


def test_an_export_can_be_the_list_of_another_output(declare, caption, photos, out, tmp_path):
    declare()
    caption(photos, out)
    words = [row["words"] for row in exported(out, "parquet")]
    declare([])
    caption(tmp_path / "export.parquet", tmp_path / "second", limit=1)
    caption(tmp_path / "export.parquet", tmp_path / "second")
    assert [row["words"] for row in exported(tmp_path / "second", "jsonl")] == words


def test_a_model_and_its_fallback_each_fill_their_own(declare, weigher, trained_model, tmp_path, out):
    declare()
    write_photos(tmp_path / "scenes", range(10))
    write_strips(tmp_path / "scenes", [60])
    local.caption(tmp_path / "scenes", out, model=trained_model)
    first = rows_by_name(out)
    local.caption(tmp_path / "scenes", out, fallback=weigher)
    rows = rows_by_name(out)
    redone = {name for name, row in rows.items() if row["caption"] == "Weighed."}
    assert "60" in redone and len(redone) < len(rows)
    assert {name for name, row in rows.items() if row["size"]} == redone
    assert all(row["words"] == first[name]["caption"].split() for name, row in rows.items())

    # What the fallback said of a photo does not outlive that photo.
    (tmp_path / "scenes/60.png").write_bytes(scene_bytes(0))
    local.caption(tmp_path / "scenes", out, max_fallback_share=0)
    assert {name for name, row in rows_by_name(out).items() if row["size"]} == redone - {"60"}


def test_an_upgrade_to_a_model_without_it_leaves_no_stale_value(declare, weigher, caption, photos, out):
    declare()
    caption(photos, out)
    caption(photos, out, model=weigher, upgrade=True)
    assert [(row["words"], row["size"]["bytes"] > 0) for row in exported(out, "jsonl")] == [(None, True)] * 3


@pytest.mark.parametrize(
    ("column", "message"),
    [(WORDS.with_type(pa.string()), "words of .* holds list.*overwrite=True"), (WORDS.with_name("uri"), "column uri")],
)
def test_a_column_that_does_not_fit_is_refused_and_nothing_changes(declare, caption, photos, out, column, message):
    declare()
    caption(photos, out, limit=2)
    before = rows_by_name(out)
    declare([column])
    with pytest.raises(InputError, match=message):
        caption(photos, out)
    assert rows_by_name(out) == before
