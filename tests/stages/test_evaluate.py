import json
import logging

import pytest

from ray_caption import InputError, evaluate, export, prepare
from ray_caption.metrics import java
from tests.support.scenes import write_dataset

PUBLISHED = {
    "Bleu_1": 0.57940,
    "Bleu_2": 0.40439,
    "Bleu_3": 0.27854,
    "Bleu_4": 0.19083,
    "METEOR": 0.19525,
    "ROUGE_L": 0.39625,
    "CIDEr": 0.59979,
}
needs_java = pytest.mark.skipif(not java.java_works(), reason="Java is missing")


@pytest.fixture
def no_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


def write(folder, results, references):
    def entries(pairs):
        return [{"image_id": id, "caption": text} for id, text in pairs]

    (folder / "results.json").write_text(json.dumps(entries(results)))
    (folder / "references.json").write_text(json.dumps({"annotations": entries(references)}))
    return folder / "results.json", folder / "references.json"


@needs_java
def test_the_published_scores(real_data):
    scores = evaluate(real_data / "metrics/results.json", real_data / "metrics/references.json")
    assert scores == pytest.approx(PUBLISHED, abs=1e-5)


def test_without_java_the_scores_are_close_and_meteor_is_said_to_be_missing(real_data, no_java, caplog):
    scores = evaluate(real_data / "metrics/results.json", real_data / "metrics/references.json")
    assert scores == pytest.approx({name: value for name, value in PUBLISHED.items() if name != "METEOR"}, abs=1e-3)
    assert "Java is missing, so there is no METEOR" in caplog.text


@needs_java
def test_awkward_characters_keep_each_caption_with_its_image(tmp_path):
    clean = ["a dog runs very fast", "le café est très chaud", "two birds fly over water", "one red bus stops here"]
    awkward = [
        "a dog\r\nruns\u2028very\ffast",
        "le café ||| est très chaud",
        'two birds, fly "over"\x85water',
        clean[3],
    ]
    scores = evaluate(*write(tmp_path, enumerate(awkward), enumerate(clean)))
    assert scores == pytest.approx(dict.fromkeys(PUBLISHED, 1) | {"CIDEr": 10})


def test_ids_match_across_types_and_the_rest_is_counted(tmp_path, no_java, caplog):
    caplog.set_level(logging.INFO, "ray_caption")
    results = [("1", "a dog"), (2.0, "the cat"), (9, "a stray")]
    scores = evaluate(*write(tmp_path, results, [(1, "a dog"), ("2", "the cat"), (3, "a bird"), (4, "a fish")]))
    assert scores["Bleu_2"] == pytest.approx(1)
    assert "Scoring 2 images; unscored: 2 without a caption, 1 without references" in caplog.text


@pytest.mark.parametrize(
    ("results", "message"),
    [([(7, "a")], "No image has both"), ([(1, "a"), ("1", "b")], "two captions"), ([(1, None)], "not a COCO results")],
)
def test_unusable_results(tmp_path, results, message):
    with pytest.raises(InputError, match=message):
        evaluate(*write(tmp_path, results, [(1, "a dog")]))


def test_an_output_scores_the_same_by_every_road(tmp_path, caption, no_java):
    data = write_dataset(tmp_path / "data", 4, 0, 8)
    prepare(data, tmp_path / "work")
    caption(data / "photos", tmp_path / "all")
    caption(tmp_path / "work/corpus.parquet", tmp_path / "test", split="test")
    export(tmp_path / "all", "coco", tmp_path / "results.json")
    expected = evaluate(tmp_path / "test", tmp_path / "work")
    assert expected["Bleu_1"] > 0
    for captions in (tmp_path / "all", tmp_path / "results.json"):
        assert evaluate(captions, data, split="test") == pytest.approx(expected)
