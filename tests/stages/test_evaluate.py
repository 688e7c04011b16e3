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


def standard(scores):
    return {name: value for name, value in scores.items() if name in PUBLISHED}


def write(folder, results, references):
    def entries(pairs):
        return [{"image_id": id, "caption": text} for id, text in pairs]

    (folder / "results.json").write_text(json.dumps(entries(results)))
    (folder / "references.json").write_text(json.dumps({"annotations": entries(references)}))
    return folder / "results.json", folder / "references.json"


@needs_java
def test_the_published_scores(real_data):
    scores = evaluate(real_data / "metrics/results.json", real_data / "metrics/references.json")
    assert standard(scores) == pytest.approx(PUBLISHED, abs=1e-5)


def test_without_java_the_scores_are_close_and_meteor_is_said_to_be_missing(real_data, no_java, caplog):
    scores = evaluate(real_data / "metrics/results.json", real_data / "metrics/references.json")
    assert standard(scores) == pytest.approx(
        {name: value for name, value in PUBLISHED.items() if name != "METEOR"}, abs=1e-3
    )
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
    assert standard(scores) == pytest.approx(dict.fromkeys(PUBLISHED, 1) | {"CIDEr": 10})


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


@pytest.mark.parametrize(
    ("caption", "reference", "objects", "people"),
    [
        ("two puppies on a sofa", "a dog on a couch", 0, 0),
        ("a bus and some benches", "buses by a bench", 0, 0),
        ("a dog on a bed", "a dog on a couch", 1, 0),
        ("a couple of people with a pizza", "a pizza", 0, 1),
        ("two women with a pizza", "children with pizzas", 0, 0),
        ("a hot dog", "a dog", 1, 0),
        ("a large red bus driving", "a bus", 0, 0),
    ],
)
def test_invented_objects_allow_for_plurals_and_synonyms(tmp_path, no_java, caption, reference, objects, people):
    scores = evaluate(*write(tmp_path, [(1, caption)], [(1, reference)]))
    assert (scores["invented_objects"], scores["invented_people"]) == (objects, people)


def test_invented_people_are_a_share_of_the_photos_without_any_and_nouns_are_learned(tmp_path, no_java):
    nouns = ["anvil", "box", "cactus", "drum", "easel", "flute"] * 2
    references = [f"a {noun} on the shelf" for noun in nouns] + ["a man"] * 4
    captions = ["a man", "a drum on the shelf", "two cactuses", *references[3:]]
    scores = evaluate(*write(tmp_path, enumerate(captions), enumerate(references)))
    assert (scores["invented_people"], scores["invented_objects"]) == (1 / 12, 1 / 16)


def test_variety_and_scores_by_subject(tmp_path, no_java):
    references = ["a dog chases a ball", "a cat sleeps well", "a pizza with olives", "a man waves", "a blue kite"]
    captions = [*references[:2], "a bus", "A bus.", "a bus"]
    scores = evaluate(*write(tmp_path, enumerate(captions), enumerate(references)), by_subject=True)
    assert (scores["distinct_captions"], scores["distinct_words"], scores["mean_words"]) == (0.6, 8, 3)
    counts = {name: value for name, value in scores.items() if name.startswith("images_")}
    assert counts == {"images_animals": 2, "images_food": 1, "images_people": 1, "images_other": 1}
    assert (scores["CIDEr_animals"], scores["CIDEr_food"]) == pytest.approx((10, 0))


def test_against_compares_image_by_image_on_those_that_both_have(tmp_path, no_java):
    references = [(n, f"thing{n} is on place{n}") for n in range(60)]
    # Both are right on half of the images and wrong on most others, so their own intervals overlap.
    ours, theirs = ([(n, text if n < right else "nothing") for n, text in references] for right in (36, 30))
    (tmp_path / "other").mkdir()
    other, _ = write(tmp_path / "other", theirs[:9:-1], references)
    scores = evaluate(*write(tmp_path, ours, references), against=other, intervals=True)
    assert scores["CIDEr"] == pytest.approx(6) and scores["CIDEr_low"] < 5
    assert scores["CIDEr_difference"] == pytest.approx(10 * 6 / 50)
    assert 0 < scores["CIDEr_difference_low"] < scores["CIDEr_difference"] < scores["CIDEr_difference_high"]
    with pytest.raises(InputError, match="no image in common"):
        evaluate(*write(tmp_path, ours[:5], references), against=other)


def test_an_exported_table_is_refused_with_what_to_give_instead(tmp_path):
    (tmp_path / "captions.parquet").write_bytes(b"PAR1\x15\x04\x15\xff")
    (tmp_path / "references.csv").write_text("file_name,caption\n1.jpg,a dog\n")
    with pytest.raises(InputError, match="is a table. Name the output's folder"):
        evaluate(tmp_path / "captions.parquet", tmp_path / "references.csv")
