"""`schema`: a reply's fields become columns."""

import csv
import functools
import json
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

import ray_caption
from ray_caption import InputError
from tests.support import local
from tests.support.chat_server import completion, failure
from tests.support.local import rows_by_name
from tests.support.scenes import write_strips

TEXT = {"type": "string"}


class Size(pydantic.BaseModel):
    width: float


class Photo(pydantic.BaseModel):
    caption: str
    keywords: list[str]
    colour: Literal["red", "blue"]
    people: int | None
    indoors: bool
    sizes: list[Size]
    either: int | str


FIELDS = {"colour": "red", "people": 2, "indoors": False, "sizes": [{"width": 1.5}], "either": 7}
REPLY = {"caption": "A ball. It is red.", "keywords": ["ball", "lawn", "ball"], **FIELDS}
STORED = FIELDS | {"either": "7"}


@pytest.fixture
def schema(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(Photo.model_json_schema()))
    return tmp_path / "schema.json"


@pytest.fixture
def photos(tmp_path):
    return write_strips(tmp_path / "photos", range(10, 14))


@pytest.fixture
def caption(server, photos, out):
    server.script = lambda request: completion(f"Sure!\n```json\n{json.dumps(REPLY)}\n```")
    return functools.partial(local.caption, photos, out, model="openai:seer", endpoint=server.endpoint)


def test_fields_become_typed_columns_and_reach_the_exports(caption, schema, server, photos, out, tmp_path):
    assert caption(schema=schema).succeeded == 4
    row = rows_by_name(out)["10"]
    assert STORED.items() <= row.items() and (row["caption"], row["keywords"]) == (REPLY["caption"], ["ball", "lawn"])
    assert pq.read_table(out).schema.field("people").type == pa.int64()
    asked = server.requests[-1].body["response_format"]["json_schema"]
    assert asked["strict"] and asked["schema"]["$defs"]["Size"]["additionalProperties"] is False

    (photos / "list.csv").write_text("file_name,colour\n10.png,mine\ngone.png,none\n")
    ray_caption.export(out, "jsonl", tmp_path / "rows.jsonl")
    assert STORED.items() <= json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0]).items()
    for format in ("parquet", "csv"):
        ray_caption.export(out, format, tmp_path / f"joined.{format}", join=photos / "list.csv")
    joined, missing = pq.read_table(tmp_path / "joined.parquet").to_pylist()
    assert {name: joined[f"caption_{name}"] for name in STORED} == STORED and missing["caption_people"] is None
    cells = next(csv.DictReader((tmp_path / "joined.csv").read_text().splitlines()))
    wanted = {"colour": "mine", "caption_colour": "red", "caption_keywords": "ball; lawn", "caption_people": "2"}
    assert wanted.items() <= cells.items() and cells["caption_sizes"] == '{"width": 1.5}'
    for format, shown in (("html", tmp_path / "html"), ("xmp", tmp_path / "xmp/10.png.xmp")):
        ray_caption.export(out, format, tmp_path / format)
        assert "li>lawn</" in shown.read_text()
    assert len(ray_caption.search(out, "lawn")) == 4


def test_an_output_keeps_its_schema_and_notices_an_edit(caption, schema):
    caption(schema=schema, limit=1)
    schema.write_text(json.dumps({"properties": {"caption": TEXT}}))
    assert caption().succeeded == 3
    with pytest.raises(InputError, match="made with reply schema"):
        caption(schema=schema)
    assert caption(schema=schema, upgrade=True).succeeded == 4


@pytest.mark.parametrize(
    "bad",
    [
        "A ball.",
        '{"caption": "A ball.", "keywo',
        *(
            json.dumps(REPLY | change)
            for change in (
                {"colour": "green"},
                {"people": 2**70},
                {"caption": " "},
                {"sizes": [{"width": float("nan")}]},
                {"keywords": ["\ud83d"]},
            )
        ),
    ],
)
def test_a_reply_that_does_not_fit_is_tried_once_more(caption, schema, server, out, bad):
    def script(request):
        is_bad = request.image.width == 10 or (request.image.width == 11 and "did not fit" not in request.prompt)
        return completion(bad if is_bad else json.dumps(REPLY))

    server.script = script
    run = caption(schema=schema)
    assert (run.succeeded, run.failures, run.input_tokens) == (3, {"no_caption": 1}, 60)
    assert "does not fit the schema" in rows_by_name(out)["10"]["error"]
    assert sorted(request.image.width for request in server.requests) == [10, 10, 11, 11, 12, 13, 64]


def test_a_server_without_structured_output_gets_the_schema_in_the_prompt(caption, schema, server):
    fits, refusal = server.script, failure(400, "response_format is not supported")
    server.script = lambda request: refusal if "response_format" in request.body else fits(request)
    assert caption(schema=schema).succeeded == 4
    assert '"indoors"' in server.requests[-1].prompt


def test_a_model_that_never_writes_json_is_stopped(caption, schema, server):
    server.script = lambda request: completion("A ball.")
    with pytest.raises(InputError, match="first photos.*does not fit"):
        caption(schema=schema)


def test_the_captioner_class_and_a_users_own_model_take_it(schema, photos):
    caption = ray_caption.Captioner(f"python:{__name__}:recite", schema=schema).caption(photos / "10.png")
    assert (caption.text, caption.keywords, caption.extra) == (REPLY["caption"], ["ball", "lawn"], STORED)


def recite(device):
    return lambda images, prompts: [json.dumps(REPLY)] * len(images)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "JSON"),
        ([], "no JSON Schema of an object"),
        ({"properties": {"caption": {"type": "text"}}}, "no valid JSON Schema"),
        ({"properties": {"title": TEXT}}, '"caption"'),
        ({"properties": {"caption": TEXT, "keywords": TEXT}}, "array of strings"),
        ({"properties": {"caption": TEXT}, "required": ["colour"]}, "requires 'colour'"),
        ({"properties": {"caption": TEXT, "a": {"$ref": "other.json"}}}, "not in that file"),
        ({"properties": {"caption": TEXT, "a": {"$ref": "#/properties/a"}}}, "back to itself"),
        *(
            ({"properties": {"caption": TEXT, "size": TEXT, name: TEXT}}, "Rename it")
            for name in ("uri", "Error", "confidence", "embedding", "_row", "SIZE", "Caption")
        ),
    ],
)
def test_a_bad_schema_is_refused_before_any_request(caption, schema, server, content, message):
    schema.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message):
        caption(schema=schema)
    assert not server.requests


def test_without_a_prompt_the_caption_loses_its_lead_in(caption, schema, server, out):
    server.script = lambda request: completion(json.dumps(REPLY | {"caption": "This image shows a ball."}))
    caption(schema=schema)
    assert rows_by_name(out)["10"]["caption"] == "A ball."
