"""What is done for a whole column at once agrees with what is done for one row."""

import os
import random

import pyarrow as pa
import pytest

from ray_caption import InputError
from ray_caption.sources import lists, text_tables
from ray_caption.sources.text_tables import open_table
from ray_caption.sources.uris import image_name, image_names

ODD_LINES = [
    "",
    "  ",
    ",,",
    "x,PATH ,y",
    "\ufeffx,path,y",
    "\ufeffq,a.jpg,1",
    "1,a.jpg",
    "1,a.jpg,2,3",
    "1,,2",
    "1,a.jpg,2\r",
]
ODD_CELLS = [
    '"a,b"',
    '""',
    '"12"" wide"',
    '12"',
    '"a"b',
    ' "a"',
    '" ""a"',
    '"a\nb"',
    "a\rb",
    '"',
    "é\0",
    "NULL",
    "007",
    "",
]
STARTS = [
    "https://h.invalid/",
    "HTTP://u:p@h.invalid/",
    "//h.invalid/",
    "s3://b/",
    "tar://a.jpg::",
    "~",
    "/",
    " ",
    '"',
    "",
]
PIECES = [
    "a",
    "b.jpg",
    "/",
    "..",
    "link/",
    "odd/",
    " ",
    "é",
    "%41",
    "eyJa.eyJb.c",
    "bot1:" + "k" * 30,
    ", c.jpg",
    "#x",
    "\\",
]
QUERIES = ["", "", "?v=12", "?w=1&id=abcdefghijklmnopqrstuvwxyz", "?v=1&token=abcdefghijk", "?", ";jsessionid=1"]


def outcome(read):
    try:
        return read()
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("separator", [",", "\t", "|"])
def test_batches_have_the_same_rows_and_errors_as_reading_row_by_row(tmp_path, monkeypatch, separator):
    chance, path, parsed, parse = random.Random(0), tmp_path / "own.csv", [], text_tables._parse_plain
    monkeypatch.setattr(text_tables, "_parse_plain", lambda *given: parsed.append(parse(*given)) or parsed[-1])

    def read(how):
        with open_table(str(path)) as table:
            return how(table, table.find_header(lambda names: "path" in names))

    def in_batches(table, header):
        return [list(row.values()) for batch in table.batches(header, 1, 2) for row in batch.to_pylist()]

    for _ in range(400):
        lines = [
            chance.choice(ODD_LINES)
            if chance.random() < 0.15
            else f"{chance.choice(['1'] * 20 + ODD_CELLS)},a.jpg,{last}"
            for last in chance.choices(["2"] * 20 + ODD_CELLS, k=7)
        ]
        end = chance.choice(["\n", "\r\n", "\r"])
        path.write_bytes((end.join(["x,path,y", *lines]) + chance.choice(["", end])).replace(",", separator).encode())
        wanted = outcome(lambda: read(lambda table, header: [cells for _, cells in table.rows(header, 1)]))
        assert outcome(lambda: read(in_batches)) == wanted
    assert 200 < parsed.count(None) < len(parsed) - 200


def test_ordinary_entries_get_the_uris_that_a_closer_look_would_give(tmp_path, monkeypatch):
    os.mkdir(odd := os.fsencode(tmp_path) + b"/\xff")
    (tmp_path / "odd").symlink_to(os.fsdecode(odd))
    (tmp_path / "link").symlink_to(tmp_path.parent)
    chance, plain_uris, shortcuts = random.Random(0), lists.plain_uris, []
    entries = [
        chance.choice([*STARTS, f"{tmp_path}/"])
        + "".join(chance.choices(PIECES, k=chance.randint(0, 3)))
        + chance.choice(QUERIES)
        for _ in range(6000)
    ]
    table = pa.table({"uri": [*entries, None], "number": range(len(entries) + 1)})
    monkeypatch.setattr(lists, "read_rows", lambda *_: [table])

    def read(path, shortcut):
        monkeypatch.setattr(lists, "plain_uris", shortcut)
        return pa.concat_tables(lists.read_list(path))

    for path in (f"{tmp_path}/list.parquet", "s3://bucket/lists/list.parquet"):
        quick = read(path, lambda *given: shortcuts.append(plain_uris(*given)) or shortcuts[-1])
        assert quick.to_pylist() == read(path, lambda cells, _: pa.nulls(len(cells), pa.string())).to_pylist()
        assert 300 < len(shortcuts[-1].drop_null()) < 3000
        names = [image_name(uri).encode(errors="backslashreplace").decode() for uri in quick["uri"].to_pylist()]
        assert image_names(quick["uri"]).to_pylist() == names
