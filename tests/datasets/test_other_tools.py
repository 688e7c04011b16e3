"""Annotations as other tools write them. Each gives the corpus of the plain file."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.config.job_file import load_job
from ray_caption.sources.reading import read_image
from ray_caption.storage import files
from ray_caption.text.tokens import detokenize, tokenize
from tests.support.scenes import scene_bytes, write_dataset
from tests.support.shards import write_tar

CAPTIONS = {"a.jpg": "a red house", "b.jpg": "a small house", "c.jpg": "a brown roof"}
PHOTOS = {name: scene_bytes(number) for number, name in enumerate(CAPTIONS)}
PAIRS = list(CAPTIONS.items())
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
UPLOAD = "/data/upload/1/0a1b2c3d-"


def downloads(**more):
    """img2dataset's table, in which the last download failed."""
    table = {"caption": [*CAPTIONS.values(), "gone"], "url": ["https://photos.invalid/x.jpg"] * 4, "key": list("abcd")}
    return pa.table(table | {"status": ["success"] * 3 + ["failed_to_download"]} | more)


def samples(*parts):
    return [
        (name.replace(".jpg", part), PHOTOS[name] if part.endswith("jpg") else text.encode())
        for name, text in PAIRS
        for part in parts
    ]


def label_studio(name, text):
    result = {"type": "textarea", "value": {"text": [text]}}
    return {"id": 1, "data": {"captioning": UPLOAD + name}, "annotations": [{"result": [result]}]}


def llava(name, text):
    turns = [("human", "<image>"), ("gpt", text), ("human", "Is it big?"), ("gpt", "No.")]
    return {"id": name[0], "image": name, "conversations": [{"from": who, "value": said} for who, said in turns]}


STATS = {"00000_stats.json": {"count": 4}}
LAYOUTS = {
    "llava": PHOTOS | {"data.json": [llava(*pair) for pair in PAIRS]},
    "label studio json": PHOTOS | {"export.json": [label_studio(*pair) for pair in PAIRS]},
    "label studio csv": PHOTOS | {"e.csv": "id,caption,image\n" + "".join(f"1,{t},{UPLOAD}{n}\n" for n, t in PAIRS)},
    "textcaps": PHOTOS
    | {"v.json": {"data": [{"image_id": n[0], "image_path": f"train/{n}", "caption_str": t} for n, t in PAIRS]}},
    "names to captions": PHOTOS | {"captions.json": {name: [text] for name, text in PAIRS}},
    "tokens with a language": PHOTOS | {"captions.txt": "".join(f"{name}#enc#0 {text}\n" for name, text in PAIRS)},
    "thumbnails": {f"photos/{name}": data for name, data in PHOTOS.items()}
    | {"photos/#recycle/a.jpg": b"old", "captions.csv": "".join(f"{name},{text}\n" for name, text in PAIRS)},
    "sidecars of a Mac": {f"e\u0301{name}": data for name, data in PHOTOS.items()}
    | {f"\xe9{name[0]}.txt": text for name, text in PAIRS},
    "named text": {"s.tar": samples(".jpg", ".caption.txt")},
    "paths only": PHOTOS
    | {"t.parquet": pa.table({"image": pa.array([{"path": n} for n in PHOTOS], IMAGE), "text": CAPTIONS.values()})},
    "lists of images": {
        "t.parquet": pa.table({"images": [[{"bytes": data}] for data in PHOTOS.values()], "text": CAPTIONS.values()})
    },
    "img2dataset parquet": STATS | {"00000.parquet": downloads(jpg=[*PHOTOS.values(), None])},
    "img2dataset shards": STATS | {"00000.parquet": downloads(), "00000.tar": samples(".jpg", ".txt")},
    "img2dataset files": STATS
    | {"00000.parquet": downloads()}
    | {f"00000/{name}": data for name, data in samples(".jpg", ".txt")},
}


def write(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        if name.endswith(".tar"):
            write_tar(folder / name, content)
        elif name.endswith(".parquet"):
            pq.write_table(content, folder / name)
        else:
            text = json.dumps(content) if name.endswith(".json") and not isinstance(content, str) else content
            files.write_bytes(str(folder / name), text.encode() if isinstance(text, str) else text)
    return folder


def prepare(tmp_path, contents, name="", **settings):
    summary = ray_caption.prepare(write(tmp_path / "data", contents) / name, tmp_path / "work", min_count=1, **settings)
    return summary, pd.read_parquet(tmp_path / "work/corpus.parquet")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_photo_gets_its_own_caption(tmp_path, layout):
    summary, corpus = prepare(tmp_path, LAYOUTS[layout])
    found = {read_image(row.uri): list(row.captions) for row in corpus.itertuples()}
    assert found == {PHOTOS[name]: [text] for name, text in PAIRS}
    assert summary.dropped == ({"not downloaded": 1} if layout == "img2dataset parquet" else {})


def test_two_images_of_one_sample_share_its_caption(tmp_path):
    _, corpus = prepare(tmp_path, {"s.tar": samples(".left.jpg", ".right.jpg", ".txt")})
    assert sorted(text for (text,) in corpus.captions) == sorted([*CAPTIONS.values()] * 2)


def test_a_dotted_name_is_not_given_its_neighbours_caption(tmp_path):
    members = [("2026.1.jpg", PHOTOS["a.jpg"]), ("2026.1.txt", b"a house"), ("2026.2.jpg", PHOTOS["b.jpg"])]
    assert prepare(tmp_path, {"s.tar": members})[0].dropped == {"without a caption": 1}


def test_rejected_and_canned_captions_are_left_out_and_counted(tmp_path):
    notes = [{"caption": "a house"}, {"caption": "spam", "is_rejected": True}, {"caption": "no", "is_precanned": True}]
    content = {"images": [{"id": 0, "file_name": "a.jpg"}], "annotations": [{"image_id": 0} | each for each in notes]}
    summary, _ = prepare(tmp_path, PHOTOS | {"val.json": content})
    assert (summary.captions, summary.dropped) == (1, {"rejected captions": 2})


@pytest.mark.parametrize("layout", ["table", "sidecars"])
def test_folders_named_as_splits_are_the_splits(tmp_path, layout):
    names = [f"{split}/{number}" for split in ("train", "test") for number in range(10)]
    lines = "\n".join(json.dumps({"file_name": f"{name}.jpg", "text": "a house"}) for name in names)
    texts = {"metadata.jsonl": lines} if layout == "table" else {f"{name}.txt": "a house" for name in names}
    _, corpus = prepare(tmp_path, {f"{name}.jpg": b"" for name in names} | texts)
    assert [uri.split("/")[-2] for uri in corpus.uri] == list(corpus.split) and len(corpus) == 20


@pytest.mark.parametrize("order", [1, -1])
def test_a_stated_split_beats_a_hashed_one(tmp_path, order):
    data = write_dataset(tmp_path / "data", 80, 10, 10)
    (data / "more.csv").write_text("".join(f"photos/{number}.jpg,some thing\n" for number in range(100)))
    datasets = [data / "dataset_scenes.json", data / "more.csv"][::order]
    assert ray_caption.prepare(datasets, tmp_path / "work").images == {"train": 80, "val": 10, "test": 10}


def test_scripts_without_spaces_are_split_into_characters_and_joined_again(tmp_path):
    assert tokenize("草地上有2只dog。") == ["草", "地", "上", "有", "2", "只", "dog"]
    for text in ("草地上有一座红色的房子", "犬が走っている", "สุนัขวิ่ง", "강아지가 달린다", "कुत्ता दौड़ता है"):
        assert detokenize(tokenize(text)) == text and len(tokenize(text)) > 1
    texts = ["草地上有一座红色的房子", "两个孩子在海边玩耍", "一只狗在奔跑"]
    references = {"annotations": [{"image_id": n, "caption": text} for n, text in enumerate(texts)]}
    results = [{"image_id": n, "caption": f"{text}呢"} for n, text in enumerate(texts)]
    write(tmp_path, {"references.json": references, "results.json": results})
    assert ray_caption.evaluate(tmp_path / "results.json", tmp_path / "references.json")["Bleu_4"] > 0.8


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", {"pictures": 1}, 'This shape works too: .."file_name": "a.jpg"'),
        ("x.json", [{"pic": "a.jpg", "said": "a"}], 'this shape: .."file_name"'),
        ("x.json", "[" * 100_000, "nested too deeply"),
        ("x.jsonl", '{"image": "a.jpg", "caption": "cut \\ud83d"}', "line 1, cannot be read.*half of a character"),
        ("x.csv", "image,caption\na.jpg," + "x" * 100_001, "the limit is 100,000"),
    ],
    ids=["object", "list", "deep", "surrogate", "long"],
)
def test_any_other_file_gets_one_sentence_and_changes_nothing(tmp_path, name, content, message):
    prepare(tmp_path, LAYOUTS["llava"])
    before = [path.read_bytes() for path in sorted(tmp_path.glob("work/*"))]
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, {name: content}, name)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("work/*"))] == before


def test_stray_quotes_between_ids_get_a_warning_and_an_open_one_takes_no_long_search(tmp_path, caplog):
    prepare(tmp_path, PHOTOS | {"x.csv": 'id,caption\na,"a 12 inch\nb,plain\nc,a 14"\n'})
    assert "line 2, opens a quote that closes on line 4" in caplog.text
    with pytest.raises(InputError, match="line 2, opens a quote that never closes"):
        prepare(tmp_path, {"x.csv": 'id,caption\na,"open\n' + "b,plain\n" * 100_000})


def test_job_files_have_limits(tmp_path):
    aliases = ["a0: &a0 [x, x, x, x, x, x]", *(f"a{n}: &a{n} [{f'*a{n - 1},' * 6}]" for n in range(1, 14))]
    (tmp_path / "job.yaml").write_text("\n".join(aliases))
    with pytest.raises(InputError, match="more than 200,000 values"):
        load_job(tmp_path / "job.yaml", {})
    with pytest.raises(InputError, match="max_words cannot be 1000000000.*1000"):
        load_job(None, {"caption.max_words": 10**9})
    with pytest.raises(InputError, match="no setting caption.language. docs/settings.md"):
        load_job(None, {"caption.language": "fr"})


def chat(style, name, text):
    """With a name of None, a row of talk alone."""
    if style == "llava":
        turns = [{"from": "system", "value": "Be brief"}, {"from": "gpt", "value": text}]
        return {"id": "7", "conversations": turns} | ({"image": name} if name else {})
    if style == "parts":
        question = [{"type": "text", "text": "What is it?"}] + [{"type": "image", "image": name}] * bool(name)
        answer = [{"type": "text", "text": text}]
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    turns = [("user", "<image>What is it?"), ("assistant", text), ("user", "Sure?"), ("assistant", "Yes")]
    return {"messages": [{"role": role, "content": said} for role, said in turns], "images": [name] * bool(name)}


@pytest.mark.parametrize("style", ["llava", "parts", "sharegpt"])
def test_chats_give_their_first_answers_and_rows_without_an_image_are_counted(tmp_path, style):
    rows = [chat(style, None, "Hello")] * 1001 + [chat(style, name, text) for name, text in PAIRS]
    summary, corpus = prepare(tmp_path, PHOTOS | {"train.json": rows})
    assert {files.name(row.uri): list(row.captions) for row in corpus.itertuples()} == {n: [t] for n, t in PAIRS}
    assert summary.dropped == {"rows without an image": 1001}


def test_an_answer_about_several_images_is_no_caption(tmp_path):
    rows = [chat("sharegpt", *PAIRS[0]), chat("sharegpt", None, "The first is red") | {"images": ["b.jpg", "c.jpg"]}]
    summary, _ = prepare(tmp_path, PHOTOS | {"train.json": rows}, image_column="images", caption_column="messages")
    assert (summary.captions, summary.dropped) == (1, {"rows with several images": 1})


@pytest.mark.parametrize("texts", [{"a.txt": "a house"}, {"captions.csv": "image,caption\na,a house\n"}])
def test_a_raw_file_beside_its_jpeg_is_not_a_second_photo(tmp_path, texts):
    _, corpus = prepare(tmp_path, {"a.jpg": PHOTOS["a.jpg"], "a.CR2": b"raw"} | texts)
    assert list(map(files.name, corpus.uri)) == ["a.jpg"]


def test_an_empty_shard_among_others_is_counted(tmp_path):
    summary, _ = prepare(tmp_path, {"0.tar": samples(".jpg", ".txt"), "1.tar": []})
    assert (summary.captions, summary.dropped) == (3, {"empty shards": 1})
