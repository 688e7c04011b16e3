import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ray_caption import evaluate
from ray_caption.cli.commands import app
from ray_caption.metrics.naming import names_subject
from tests.support.scenes import write_photos


@pytest.fixture(autouse=True)
def no_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


@pytest.mark.parametrize(
    ("text", "subjects", "strictly", "or_singular"),
    [
        ("A Shark, swimming.", ["great white shark"], True, True),
        ("a white boat", ["white shark"], False, False),
        ("a goldfish", ["fish"], False, False),
        ("a goldfish", ["fish", "goldfish"], True, True),
        ("a puppy", ["dog"], False, False),
        ("two dogs", ["dog"], False, False),
        ("dog", ["dogs"], False, True),
        ("berry", ["red berries"], False, True),
        ("cookie", ["cookies"], False, True),
        ("peach", ["peaches"], False, True),
        ("knife", ["knives"], False, True),
        ("goose", ["geese"], False, True),
        ("tin can", ["canes"], False, False),
        ("a dog", ["", "?"], False, False),
    ],
)
def test_the_rule(text, subjects, strictly, or_singular):
    assert (names_subject(text, subjects), names_subject(text, subjects, or_singular=True)) == (strictly, or_singular)


def write_references(folder, subjects, new=()):
    def sentences(number):
        # Karpathy's own files have tokens too, and are read by another path.
        tokens = {"tokens": ["a", "thing"]} if number % 2 else {}
        return [{"raw": "a thing", **tokens}, {"raw": "a thing", "subject": subjects[number], **tokens}]

    images = [
        {"filename": f"{n}.jpg", "sentences": sentences(n), "new_subject": n in new} for n in range(len(subjects))
    ]
    (folder / "references.json").write_text(json.dumps({"images": images}))
    return folder / "references.json"


def test_only_marked_images_count_and_the_command_shows_the_shares(tmp_path):
    captions = ["a shark", "a red kite", "a bird", "a harp", "a thing"]
    results = tmp_path / "results.json"
    results.write_text(json.dumps([{"image_id": f"{n}.jpg", "caption": text} for n, text in enumerate(captions)]))
    references = write_references(tmp_path, ["white shark", "kite", "toucan", "harp", None], new=(1, 2, 4))
    shown = CliRunner().invoke(app, ["evaluate", str(results), str(references)], catch_exceptions=False).stdout
    shares = dict(line.split() for line in shown.splitlines() if "subjects" in line)
    assert shares == {"subjects_named": "0.7500", "new_subjects_named": "0.5000"}
    assert "new_subjects_named" not in evaluate(results, write_references(tmp_path, ["kite"] * 5))
    assert "subjects_named" not in evaluate(results, write_references(tmp_path, [None] * 5))


def test_the_first_five_keywords_count(tmp_path, caption):
    keywords = {"0.jpg": [*"abcd", "green apple"], "1.jpg": [*"abcde", "apple"], "2.jpg": None, "3.jpg": ["apples"]}
    write_photos(tmp_path / "photos", range(4))
    caption(tmp_path / "photos", tmp_path / "out")
    for path in (tmp_path / "out").glob("part-*"):
        part = pq.read_table(path)
        part = part.select([name for name in part.column_names if name != "keywords"])
        cells = [keywords[uri.rpartition("/")[2]] for uri in part["uri"].to_pylist()]
        pq.write_table(part.append_column("keywords", pa.array(cells, pa.list_(pa.string()))), path)
    assert evaluate(tmp_path / "out", write_references(tmp_path, ["apples"] * 4))["subjects_in_keywords"] == 0.5
