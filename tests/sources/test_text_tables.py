"""One file means the same to `caption`, `prepare` and `export --join`."""

import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ray_caption import InputError, export
from ray_caption.datasets.annotations import read_datasets
from ray_caption.sources.folders import Skipped
from ray_caption.sources.lists import read_list
from ray_caption.sources.text_tables import open_table
from tests.support import local
from tests.support.scenes import write_photos


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def write(folder, text, name="own.csv"):
    (folder / name).write_bytes(text.encode())
    return str(folder / name)


def listed(path):
    rows = [row for batch in read_list(path, Skipped()) for row in batch.to_pylist()]
    return [(row["uri"].rpartition("/")[2], row["text"]) for row in rows]


def annotated(path):
    return [(image.file, text) for image in read_datasets(path)[0].images for text in image.captions]


@pytest.fixture(params=[listed, annotated])
def read(request):
    return request.param


TABLES = {
    "a cell of several lines": (
        'sku,text,path\nS1,"Cotton shirt.\nRed, large",a.jpg\n',
        ["Cotton shirt.\nRed, large"],
    ),
    "a cell that names a photo": ('path,text\na.jpg,"See also:\nb.jpg, the back"\n', ["See also:\nb.jpg, the back"]),
    "a quoted cell in a TSV": ('path\ttext\na.jpg\t"Two\nlines\tand a tab"\n', ["Two\nlines\tand a tab"]),
    "a heading of two lines": ('path,"Size\n(cm)",text\na.jpg,5,A dog\n', ["A dog"]),
    "plain TSV, a title in quotes": ('text\tpath\n"Noon" by X\ta.jpg\nA dog\tb.jpg\n', ['"Noon" by X', "A dog"]),
    "plain TSV, an open quote": ('text\tpath\n"Noon\ta.jpg\nA dog\tb.jpg\n', ['"Noon', "A dog"]),
    "plain TSV, quotes that pair up": (
        'text\tpath\n"Noon\ta.jpg\nA dog\tb.jpg\n\n12"\tc.jpg\n',
        ['"Noon', "A dog", '12"'],
    ),
    "plain TSV, quotes in two cells": ('text\tsize\tpath\n"Noon\t12"\ta.jpg\n', ['"Noon']),
    "quotes in the text of a CSV": ('path,text\na.jpg,"Noon" by X\nb.jpg,12" wide\n', ['"Noon" by X', '12" wide']),
    "a space after each comma": ('path, text\na.jpg, "A dog,\nwet"\nb.jpg, A cat\n', ["A dog,\nwet", "A cat"]),
    "two files joined": ("path,text\na.jpg,A dog\n\ufeffPath,Text\nb.jpg,A cat\n", ["A dog", "A cat"]),
    "a code fence": ("```csv\npath,text\na.jpg,A dog\n```\n", ["A dog"]),
    "a lone CR in a caption": ("path,text\na.jpg,A dog\rruns\n", ["A dog runs"]),
    "an old Mac's line ends": ('path,text\ra.jpg,"A dog\nruns"\rb.jpg,A cat\r', ["A dog\nruns", "A cat"]),
}


@pytest.mark.parametrize("case", TABLES)
def test_each_photo_has_its_own_text(tmp_path, read, case):
    text, expected = TABLES[case]
    assert read(write(tmp_path, text)) == list(zip(["a.jpg", "b.jpg", "c.jpg"], expected, strict=False))


def test_a_plain_tsv_of_urls_has_one_row_for_each_line(tmp_path):
    texts = ['"Noon', "a ball", 'a 12"']
    lines = [f"{text}\thttps://photos.invalid/{number}\n" for number, text in enumerate(texts)]
    assert listed(write(tmp_path, "text\turl\n" + "".join(lines), "own.tsv")) == list(zip("012", texts, strict=True))


def test_only_a_cell_whose_lines_look_like_rows_gets_a_warning(tmp_path, read, caplog):
    read(write(tmp_path, 'path,text\na.jpg,"Cotton shirt.\nRed, large"\n'))
    assert "quote" not in caplog.text
    read(write(tmp_path, 'path,text\na.jpg,"12 inch\nb.jpg,fine\nc.jpg,a 14"\n'))
    assert caplog.text.count("line 2, opens a quote that closes on line 4") == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('a.jpg,"Two\nlines",1\nb.jpg,"open,2\nc.jpg,x,3\n', "line 4, opens a quote that never closes"),
        ('a.jpg,"say "hi", ok"\n', "line 2, has a stray quote"),
        ("a.jpg,A dog, a cat,1\n", "line 2, has 4 cells under 3"),
        (f"a.jpg,{'x' * 200_000},1\n", "line 2, has a cell of over 131,072 characters"),
    ],
    ids=["open", "stray", "wide", "long"],
)
def test_a_row_that_could_be_read_in_two_ways_is_refused(tmp_path, read, rows, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, "path,text,size\n" + rows))


CELLS = st.lists(st.sampled_from([*'a ,;|\t"\n\r\u2028é', "b.jpg"]), max_size=6).map("".join)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), max_examples=300)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;"), st.booleans())
def test_a_well_formed_file_is_believed(tmp_path, pairs, separator, quote_all):
    rows = [[before, "a.jpg", after] for before, after in pairs]
    text = as_csv([["x", "path", "y"], *rows], delimiter=separator, quoting=csv.QUOTE_ALL * quote_all)
    with open_table(write(tmp_path, text)) as table:
        assert [cells for _, cells in table.rows(table.find_header(lambda names: "path" in names), 1)] == rows


def test_memory_does_not_grow_with_the_table(tmp_path):
    path = write(tmp_path, "path\ttext\n" + 'a.jpg\t"open\n' + f"b.jpg\t{'x' * 2000}\n" * 15_000)
    tracemalloc.start()
    with open_table(path) as table:
        rows = sum(1 for _ in table.rows(table.find_header(any), 0, warn=False))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 15_001 and peak < 15e6  # Half of the file


def test_a_join_gives_the_users_own_cells_back_and_escapes_only_ours(tmp_path):
    table = [
        ["sku", "", "@name", " note ", "path", ""],
        ["S1", "kept", "+33 6 12", "Cotton shirt.\nRed, large", "0.jpg", "-5%"],
        ["  S2", "", "=A1", "  indented", "1.jpg", ""],
    ]
    write_photos(tmp_path, range(2))
    catalogue = write(tmp_path, as_csv(table))
    local.caption(catalogue, tmp_path / "out", model=f"python:{__name__}:Formulas")
    assert local.rows_by_name(tmp_path / "out")["0"]["note"] == "Cotton shirt.\nRed, large"

    export(tmp_path / "out", dest=tmp_path / "joined.csv", join=catalogue)
    with open(tmp_path / "joined.csv", newline="") as file:
        joined = list(csv.reader(file))
    assert [row[:6] for row in joined] == table
    assert [row[6] for row in joined] == ["caption", "'=1+1", "'=1+1"]

    export(tmp_path / "out", dest=tmp_path / "joined.jsonl", join=catalogue)
    first = json.loads((tmp_path / "joined.jsonl").read_text().splitlines()[0])
    names = ["sku", "Unnamed: 1", "@name", "note", "path", "Unnamed: 5", "caption"]
    assert [first[name] for name in names] == [*table[1], "=1+1"]


class Formulas:
    uses_gpu = False

    def __init__(self, device):
        pass

    def __call__(self, images, prompts):
        return ["=1+1"] * len(images)
