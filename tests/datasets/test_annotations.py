import csv
import io
import json
import tarfile

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ray_caption
from ray_caption import InputError
from ray_caption.datasets.annotations import read_datasets
from ray_caption.datasets.annotations.dataset import Columns
from ray_caption.metrics.pairing import read_pairs, read_references
from ray_caption.text.tokens import detokenize, tokenize
from tests.support import local
from tests.support.scenes import scene_bytes

CAPTIONS = {"a.jpg": ['A café, "open" .', "Ein Hund ||| läuft"], "b c.jpg": ["A horse; it runs"]}
PAIRS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def read(path, *columns):
    return {i.file: i.captions for dataset in read_datasets(str(path), Columns(*columns)) for i in dataset.images}


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def write(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("top", [[["image", "caption"]], [["My photos, 2026"], [], ["File Name", "Alt Text", ""]], []])
def test_a_table_however_it_was_saved(tmp_path, encoding, separator, top):
    rows = [*top, *PAIRS[:2], [], ["", ""], PAIRS[2]]
    assert read(write(tmp_path, "own.csv", as_csv(rows, delimiter=separator), encoding)) == CAPTIONS


@pytest.mark.parametrize(
    "text",
    [
        'image\tcaption\na.jpg\t"Stop\na.jpg\tsign", she said\n',
        'id,caption_1,caption_2,image_path\n7,"""Stop","sign"", she said",a.jpg\n',
        'image,captions\na.jpg,"[\'""Stop\'\n \'sign"", she said\']"\n',
        'image_name| comment_number| comment\na.jpg| 0| "Stop\na.jpg| 4   sign", she said\n',
    ],
    ids=["never quoted", "numbered columns", "an array from pandas", "Kaggle's broken row"],
)
def test_odd_layouts(tmp_path, text):
    assert read(write(tmp_path, "own.csv", text)) == {"a.jpg": ['"Stop', 'sign", she said']}


def test_a_last_column_of_captions_needs_no_quotes(tmp_path):
    assert read(write(tmp_path, "own.csv", "image,caption\na.jpg,A dog, a cat,\n")) == {"a.jpg": ["A dog, a cat"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption,split\na.jpg,A dog, a cat,train", "line 2, has 4 cells"),
        ('image,caption\na.jpg,"A dog\nb.jpg,A cat', "line 2, opens a quote"),
        ("image,caption\na.jpg,A dog\nthat runs", "line 3, is not a row"),
        ("image,caption\na.jpg,A dog\n,A cat", "line 3, has a caption and no image"),
        ("image,caption,split\na.jpg,A dog,train\na.jpg,A cat,test", "line 3, puts a.jpg in test"),
        ("image,caption,set\na.jpg,A dog,holiday", "line 2, has the split 'holiday'"),
        ("image,text,comment\na.jpg,A dog,good", "in text or comment. Name one in `caption_column`"),
        ("image,caption,caption\na.jpg,A dog,A cat", "two columns named caption"),
        ("Bild;Satz\na.jpg;Ein Hund", "no column of images among 'Bild', 'Satz'.*`image_column`"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, "own.csv", text))


def test_flags_name_other_columns(tmp_path):
    assert read(write(tmp_path, "own.csv", "Satz;Bild\nEin Hund;a.jpg"), "Bild", "satz") == {"a.jpg": ["Ein Hund"]}


def test_the_real_samples(real_data):
    def sample(name):
        return read(real_data / "formats" / name)

    kaggle, tokens = sample("kaggle_flickr30k_results_excerpt.csv"), sample("results_20130124_excerpt.token")
    assert kaggle.pop("2199200615.jpg") == ["A dog runs across the grass ."]
    assert (both := kaggle.keys() & tokens.keys()) and all(kaggle[name] == tokens[name] for name in both)
    assert {len(texts) for texts in [*kaggle.values(), *sample("kaggle_flickr8k_captions_excerpt.txt").values()]} == {5}


def write_layout(folder, layout):
    """The same two photos and three captions. Returns what a user would name."""
    photos = {name: scene_bytes(number) for number, name in enumerate(CAPTIONS)}
    texts = {name.replace(".jpg", ".txt"): "\r\n".join(own).encode() for name, own in CAPTIONS.items()}
    if layout == "shard":
        with tarfile.open(folder / "00000.tar", "w") as shard:
            for name, data in (photos | texts).items():
                (member := tarfile.TarInfo(name)).size = len(data)
                shard.addfile(member, io.BytesIO(data))
    elif layout == "embedded":
        images = [{"bytes": data, "path": name} for name, data in photos.items()]
        pd.DataFrame({"image": images, "caption": CAPTIONS.values()}).to_parquet(folder / "train-0.parquet")
    else:
        (folder / "photos").mkdir()
        for name, data in (photos | (texts if layout == "sidecars" else {})).items():
            (folder / "photos" / name).write_bytes(data)
        table = pd.DataFrame(PAIRS, columns=["file_name", "text"])
        if layout == "jsonl":
            table.to_json(folder / "photos/metadata.jsonl", orient="records", lines=True)
        elif layout == "parquet":
            table.to_parquet(folder / "labels.parquet")
        elif layout == "no suffixes":
            table.assign(file_name=table.file_name.str[:-4].str.upper()).to_csv(folder / "labels.csv")
    return folder


@pytest.mark.parametrize("layout", ["shard", "embedded", "sidecars", "jsonl", "parquet", "no suffixes"])
def test_each_layout_trains_and_scores(tmp_path, layout, caption, tiny_backbone):
    (data := tmp_path / "data").mkdir()
    summary = ray_caption.prepare(write_layout(data, layout), tmp_path / "work", val_share=0, test_share=0)
    corpus = pd.read_parquet(tmp_path / "work/corpus.parquet")
    assert sorted(map(list, corpus.captions)) == sorted(CAPTIONS.values()) and summary.dropped == {}
    assert local.extract(tmp_path / "work", backbone=tiny_backbone).succeeded == 2

    caption(data, tmp_path / "out") if layout in ("shard", "embedded") else caption(data / "photos", tmp_path / "out")
    truth = list(read_references(str(data), Columns(None, None)))
    paired = read_pairs(str(tmp_path / "out"), truth, split=None)
    assert sorted(truth[index].captions for index in paired) == sorted(CAPTIONS.values())


def test_hugging_faces_folders_are_splits_and_the_summary_counts_what_is_left_out(tmp_path):
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        rows = [{"file_name": "1.jpg", "text": "a dog"}, {"file_name": "2.jpg", "text": " "}]
        write(tmp_path / split, "metadata.jsonl", "\n".join(map(json.dumps, rows)))
        (tmp_path / split / "1.jpg").touch()
    summary = ray_caption.prepare(tmp_path, tmp_path / "work", min_count=1)
    assert (summary.images, summary.dropped) == ({"train": 1, "val": 1, "test": 0}, {"without a caption": 2})
    assert (summary.words, summary.known_share, summary.topics) == (2, 1, ["dog"])


TEXTS = st.text(st.sampled_from([*"ab ,;|\t\"'\n\u2028éЖ[]=#"]), min_size=1).map(str.strip).filter(bool)


@SEEDED
@given(
    st.lists(TEXTS.filter(lambda text: text[:2] not in ("['", '["')), min_size=1, max_size=5), st.sampled_from(",;\t|")
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, texts, separator):
    rows = [(f"{number}.jpg", text) for number, text in enumerate(texts)]
    path = write(tmp_path, "own.csv", as_csv([("image", "caption"), *rows], delimiter=separator))
    assert read(path) == {name: [text] for name, text in rows}


@SEEDED
@given(
    st.sampled_from(["own.csv", "own.jsonl", "own.json", "own.tar", "own.parquet"]),
    st.binary() | TEXTS.map(lambda text: f"image,caption\n1.jpg,{text}".encode()),
)
def test_any_file_gives_captions_or_a_message(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    try:
        assert all(read(tmp_path / name).values())
    except InputError as error:
        assert name in str(error)


@SEEDED
@given(st.text("abn'té Ж.,-/3\n") | st.text())
def test_tokens_hold_no_space_and_keep_every_letter(text):
    tokens = tokenize(text)
    assert all(token and not any(map(str.isspace, token)) for token in tokens)
    assert tokenize(" ".join(tokens)) == tokens
    assert detokenize(tokens).count("ж") == text.lower().count("ж")
