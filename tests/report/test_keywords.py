"""A model's keywords reach XMP, the tables, a join and the gallery."""

import csv
import json
import os

import lxml.html
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_caption import export
from ray_caption.artifacts.caption_output import (
    KEYWORD_SCORES,
    KEYWORDS,
    caption_table_with,
    model_column_names,
    open_output,
    with_model_columns,
)
from ray_caption.exports.selection import sure_keywords
from ray_caption.storage.tables import conform
from tests.support.deliveries import CAPTIONS, NASTY, set_captions

COLUMNS = [pa.field("keywords", pa.list_(pa.string())), pa.field("keyword_scores", pa.list_(pa.float32()))]
FOUND = {"0.jpg": {"dog": 0.9, NASTY: 0.5, "wolf": 0.2}, "1.jpg": {"beach": 0.8, "sand": 0.7}}


def set_keywords(output, found):
    """The other rows have nulls, as those of an earlier model have."""
    table = with_model_columns(open_output(output)[0], COLUMNS)
    names = model_column_names(table.schema)
    for part in table.parts():
        rows = pq.read_table(part).to_pylist()
        for row in rows:
            scores = found.get(os.path.basename(row["uri"]))
            row[names["keywords"]] = scores and list(scores)
            row[names["keyword_scores"]] = scores and list(scores.values())
        table.write_part(part, pa.Table.from_pylist(rows, table.schema))


@pytest.fixture
def tags(exiftool, photos):
    def read(name):
        found = exiftool(photos / f"{name}.xmp")
        assert "Warning" not in found
        subject = found.get("Subject", [])
        return subject if isinstance(subject, list) else [subject]

    return read


def test_only_the_tags_that_we_wrote_are_replaced(out, photos, exiftool, tags):
    exiftool(photos / "1.jpg.xmp", "-Subject=Beach", "-Subject=Granny")
    set_keywords(out, FOUND)
    export(out, "xmp")
    assert list(map(tags, CAPTIONS)) == [["dog", NASTY], ["Beach", "Granny", "sand"], []]

    exiftool(photos / "0.jpg.xmp", "-Subject-=dog", "-Subject+=Rex", "-overwrite_original")
    set_keywords(out, {"0.jpg": {"dog": 0.9, "grass": 0.6}, "1.jpg": {"sea": 0.8, "sand": 0.3}})
    export(out, "xmp")
    assert list(map(tags, CAPTIONS)) == [["Rex", "grass"], ["Beach", "Granny", "sea"], []]

    set_keywords(out, {})
    export(out, "xmp", overwrite=True)
    assert list(map(tags, CAPTIONS)) == [["Rex"], ["Beach", "Granny"], []]


def test_sure_keywords_do_not_need_a_sure_caption(out, photos, tags):
    set_keywords(out, FOUND)
    set_captions(out, CAPTIONS, {"1.jpg": 0.1})
    export(out, "xmp")
    assert tags("1.jpg") == ["beach", "sand"] and CAPTIONS["1.jpg"] not in (photos / "1.jpg.xmp").read_text()


def test_a_lists_own_keywords_are_not_taken_for_the_models(caption, photos, tmp_path, tags):
    (tmp_path / "list.csv").write_text("uri,keywords\nphotos/1.jpg,mine\n")
    caption(tmp_path / "list.csv", tmp_path / "listed")
    set_keywords(tmp_path / "listed", FOUND)
    export(tmp_path / "listed", "xmp")
    assert tags("1.jpg") == ["beach", "sand"]
    export(tmp_path / "listed", dest=tmp_path / "a.csv")
    (row,) = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["keywords"], row["caption_keywords"], row["keyword_scores"]] == [
        "mine",
        '["beach", "sand"]',
        "[0.8, 0.7]",
    ]


def test_a_join_has_lists_or_plain_text(out, tmp_path):
    set_keywords(out, FOUND)
    (tmp_path / "shop.csv").write_text("sku,image\n1,photos/1.jpg\n2,photos/2.jpg\n3,photos/new.jpg\n")
    for suffix in ("csv", "jsonl", "parquet"):
        export(out, dest=tmp_path / f"joined.{suffix}", join=tmp_path / "shop.csv")

    def keywords(rows):
        return [(row["caption_keywords"], row["caption_keyword_scores"]) for row in rows]

    expected = [(["beach", "sand"], [0.8, 0.7]), (None, None), (None, None)]
    assert keywords(pq.read_table(tmp_path / "joined.parquet").to_pylist()) == expected
    assert keywords(map(json.loads, (tmp_path / "joined.jsonl").read_text().splitlines())) == expected
    rows = csv.DictReader((tmp_path / "joined.csv").read_text().splitlines())
    assert keywords(rows) == [("beach; sand", "0.8; 0.7"), ("", ""), ("", "")]


def test_the_gallery_shows_and_counts_them(out, tmp_path):
    set_keywords(out, FOUND)
    export(out, dest=tmp_path / "a.html")
    page = lxml.html.fromstring((tmp_path / "a.html").read_text())
    (card,) = page.xpath("//*[@id='sample']//figure[contains(@data-words, 'wolf')]")
    assert [item.text_content() for item in card.xpath(".//li")] == ["dog 0.90", f"{NASTY} 0.50", "wolf 0.20"]
    assert set(page.xpath("//*[@id='keywords']//th/text()")) == {"dog", NASTY, "beach", "sand"}


def test_a_keyword_is_sure_by_its_own_score_or_for_lack_of_one():
    words = [["cut"], ["a", "b", "c"], None, ["d", "e"], [], ["f", "g"], ["h"]]
    scores = [[0.9], [0.9, 0.4, 0.5], None, None, [], [0.1], [None]]
    schema = with_model_columns(caption_table_with("out", []), [KEYWORDS, KEYWORD_SCORES]).schema
    part = conform(pa.table({"keywords": words, "keyword_scores": scores}), schema).slice(1)
    assert sure_keywords(part).to_pylist() == [["a", "c"], [], ["d", "e"], [], ["g"], ["h"]]
