"""Lists as datasets, shops and photo sites publish them. No URL here is fetched."""

import gzip
import json
import logging

import pandas as pd
import pytest

from ray_caption import InputError
from ray_caption.sources.finding import Source, find_sources
from ray_caption.sources.folders import Skipped
from ray_caption.sources.lists import read_entries, read_list
from tests.support.scenes import scene_bytes, write_photos

SITE = "https://photos.invalid"
A, B, C = (f"{SITE}/{name}.jpg" for name in "abc")


def listed(path, content=None, column=None):
    if content is not None:
        path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    batches = [batch.drop_columns("_url") for batch in read_list(str(path), Skipped(), column)]
    return [row for batch in batches for row in batch.to_pylist()]


def uris(*arguments):
    return [row["uri"] for row in listed(*arguments)]


@pytest.mark.parametrize("name", ["train.tsv", "train.TSV.gz"])
def test_a_table_without_a_header_loses_no_row(tmp_path, name):
    texts = ['"Noon" , by X, oil, 1901', "image", 'a 12" record; seen | from below']
    rows = listed(tmp_path / name, "".join(f"{text}\t{url}\n" for text, url in zip(texts, (A, B, C), strict=True)))
    assert [(row["column_1"], row["uri"]) for row in rows] == list(zip(texts, (A, B, C), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n",
        f'{A},"a dog, wet; cold"\n{B},a cat\n',
        f'"dog","{A}"\n"cat","{B}"\n',
        f"{SITE}/page1\t{A}\n{SITE}/page2\t{B}\n",
        f"photo_id\tphoto_url\tphoto_image_url\n1\t{SITE}/page1\t{A}\n2\t{SITE}/page2\t{B}\n",
        f"url,thumbnail,original\n{SITE}/page1,{C},{A}\n{SITE}/page2,{C},{B}\n",
        f"ImageID,OriginalURL,OriginalLandingURL,Thumbnail300KURL\n1,{A},{SITE}/1,{C}\n2,{B},{SITE}/2,{C}\n",
        f"Photos\n\nNummer;Bild\n0;\n1;{A}\n2;{B}\n",
        f'SKU,Description,Images\n1,"Cotton.\nRed, large",{A}\n2,,{B}\n',
    ],
)
def test_the_column_of_photos_is_found(tmp_path, text):
    assert uris(tmp_path / "list.csv", text) == [A, B]


def test_a_url_without_a_suffix_is_not_given_up_for_an_avatar(tmp_path):
    assert uris(tmp_path / "list.csv", f"url,author_avatar,name\n{SITE}/1,{A},a.jpg\n") == [f"{SITE}/1"]


def test_the_user_is_told_the_column_and_can_choose_another(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ray_caption")
    path = tmp_path / "list.csv"
    assert listed(path, f"url,Back View\n{A},{B}\n", "back_view") == [{"url": A, "uri": B}]
    find_sources(path)
    assert "photos from 'url'" in caplog.text
    with pytest.raises(InputError, match="named side among 'url', 'Back View'"):
        listed(path, None, "side")
    with pytest.raises(InputError, match="may have its photos in column_1 or column_2.*`image_column`"):
        listed(path, f"{A},{B}\n")
    assert uris(path, None, "column_2") == [B]


@pytest.mark.parametrize("cell", [f"{A}, {B}", f"{A},{B}", f"{A}|{B}", f"{A} ; {B};", f"{A}\n{B}", str([A, B])])
def test_each_photo_of_a_cell_gets_the_rows_columns(tmp_path, cell):
    path = tmp_path / "products.csv"
    rows = listed(path, f'SKU,Images\nA-1,"{cell}"\nA-2,\nA-3,{C}\n')
    assert [(row["SKU"], row["uri"]) for row in rows] == [("A-1", A), ("A-1", B), ("A-3", C)]
    (entries,) = read_entries(str(path))  # A table to join keeps its rows and cells.
    assert (entries.uris.to_pylist(), entries.rows["Images"].to_pylist()) == ([A, None, C], [cell, "", C])


def test_a_comma_in_one_name_or_url_splits_nothing(tmp_path):
    (tmp_path / "a.jpg, b.jpg").touch()
    whole = [f"{SITE}/l_logo.png,w_100/a.jpg", f"{SITE}/mix?layers={A},{B}"]
    cells = [*whole, "a.jpg, b.jpg", "one, two.jpg", "c.jpg; d.png"]
    local = [str(tmp_path / name) for name in ("a.jpg, b.jpg", "one, two.jpg", "c.jpg", "d.png")]
    found = uris(tmp_path / "list.csv", "path\n" + "".join(f'"{cell}"\n' for cell in cells))
    assert found[0] == whole[0] and found[1].startswith(f"{SITE}/mix?layers=") and found[2:] == local


def test_a_parquet_column_may_hold_lists(tmp_path):
    pd.DataFrame({"id": [1, 2, 3], "images": [[A, B], [], [C]]}).to_parquet(tmp_path / "list.parquet")
    assert listed(tmp_path / "list.parquet") == [{"id": 1, "uri": A}, {"id": 1, "uri": B}, {"id": 3, "uri": C}]


@pytest.mark.parametrize("name", ["list.jsonl", "list.ndjson.gz"])
def test_json_lines_keep_their_types_and_late_keys(tmp_path, name):
    records = [{"url": A, "sku": 0, "size": 1}, {"url": B, "sku": 1, "size": "XL", "tags": ["é"], "more": {"a": 1}}]
    assert listed(tmp_path / name, "\n\n".join(map(json.dumps, records))) == [
        {"uri": A, "sku": 0, "size": "1", "tags": None, "more": None},
        {"uri": B, "sku": 1, "size": "XL", "tags": ["é"], "more": '{"a": 1}'},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt.gz", gzip.compress(b"a.jpg\n" * 99, mtime=0)[:-9], "not a whole gzip file"),
        ("a.jsonl", b'{"url": "a.jpg"}\n"b.jpg"\n', "line 2, is not an object"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        *(
            (name, gzip.compress(bytes(1024), mtime=0), "with gzip. Unpack it")
            for name in ("a.tar", "a.tar.gz", "a.tgz")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_list_is_refused_with_the_way_on(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        find_sources(tmp_path / name)


@pytest.mark.parametrize("pattern", ["", "*.parquet", "**"])
def test_a_folder_or_pattern_of_lists_is_read_as_lists(tmp_path, pattern):
    paths = [tmp_path / f"part-{number}.snappy.parquet" for number in range(3)]
    for path, url in zip(paths, (A, B), strict=False):
        pd.DataFrame({"URL": [url], "TEXT": ["a dog"]}).to_parquet(path)
    paths[2].write_text("A damaged part is listed too, so that reading it fails.")
    for name in ("_SUCCESS", "notes.txt", ".part-0.parquet"):
        (tmp_path / name).write_text("Fetched on Monday")
    assert find_sources(tmp_path / pattern) == [Source("list", str(path)) for path in paths]


def test_a_folder_with_images_or_with_only_their_annotations_stays_a_folder(tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\ngone.jpg,a dog\n")
    (tmp_path / "gone.txt").write_text("a dog")
    assert find_sources(tmp_path) == [Source("folder", str(tmp_path))]
    (tmp_path / "sources.txt").write_text(A)
    pd.DataFrame({"image": [scene_bytes(0)]}).to_parquet(tmp_path / "train.parquet")
    assert find_sources(tmp_path) == [Source("folder", str(tmp_path))]
    (tmp_path / "train.parquet").unlink()
    write_photos(tmp_path / "z", [0])
    assert find_sources(tmp_path) == [Source("folder", str(tmp_path))]


def test_a_windows_list_whose_first_accent_comes_late(tmp_path):
    (tmp_path / "list.txt").write_bytes(("plain.jpg\n" * 110_000 + "café.jpg\n").encode("cp1252"))
    assert uris(tmp_path / "list.txt")[-1] == str(tmp_path / "café.jpg")
