"""A second model redoes the least confident rows. The first is the example, which is surer of a wider strip."""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ray_caption
from ray_caption import InputError, RayCaptionError, TemporaryError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import load_model
from ray_caption.config.parsing import parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.models.confidence import Confidence
from ray_caption.stages.estimate import run_estimate
from ray_caption.text.vocabulary import SPECIAL_TOKENS
from tests.support import local
from tests.support.chat_server import completion, failure
from tests.support.corrections import correct
from tests.support.local import rows_by_name
from tests.support.names import write_naming_model, write_siglip
from tests.support.scenes import write_photos, write_strips

DOUBTFUL, SURE = [16, 18, 20, 22, 24], [40, 45, 50, 55, 60]


@pytest.fixture
def photos(tmp_path):
    return write_strips(tmp_path / "photos", DOUBTFUL + SURE)


@pytest.fixture
def first(photos, out, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "examples")])
    return functools.partial(local.caption, photos, out, model="python:colour_captioner:Colours")


@pytest.fixture
def both(first, server):
    return functools.partial(first, fallback="openai:seer", endpoint=server.endpoint, request_tries=2)


def redone(out):
    return sorted(int(name) for name, row in rows_by_name(out).items() if row["caption"].startswith("A photo of"))


def sent(server):
    return sorted(request.image.width for request in server.requests if not request.is_probe)


def test_only_doubtful_rows_are_redone_once_and_each_row_names_its_model(both, server, out, tmp_path):
    run = both()
    assert redone(out) == DOUBTFUL
    assert (run.succeeded, run.fallback.succeeded, run.input_tokens) == (10, 5, 50)
    status, rows = ray_caption.status(out), rows_by_name(out)
    assert (rows["16"]["model_id"], rows["60"]["model_id"]) == (status["fallback"]["model_id"], status["model_id"])
    assert (status["state"], status["doubtful"], status["fallback"]["rows"], status["left"]) == ("finished", 0, 5, 0)
    both()
    assert sent(server) == DOUBTFUL
    ray_caption.export(out, "html", tmp_path / "gallery.html")
    assert (tmp_path / "gallery.html").read_text().count("by the fallback") == 5


def test_it_can_be_added_later_and_the_share_bounds_all_runs_together(first, both, server, out):
    first()
    assert both(max_fallback_share=0.2).fallback.over_budget == 3
    both()
    assert redone(out) == sent(server) == DOUBTFUL[:2]
    both(max_fallback_share=0.3)
    assert redone(out) == sent(server) == DOUBTFUL[:3]


def test_the_share_holds_among_equal_confidences(both, photos, out):
    for copy in range(100, 110):
        (photos / f"{copy}.png").write_bytes((photos / "16.png").read_bytes())
    both(max_fallback_share=0.2)
    assert len(redone(out)) == 4


def test_a_row_that_the_fallback_fails_keeps_its_caption_and_is_not_sent_again(both, server, out):
    server.script = lambda request: {16: failure(400), 18: completion("")}.get(request.image.width)
    assert both().fallback.failures == {"refused": 1, "no_caption": 1}
    assert rows_by_name(out)["16"]["caption"] == "A mostly red photo."
    server.script = lambda request: None
    both()
    assert sent(server) == DOUBTFUL
    both(retry_failed=True)
    assert redone(out) == DOUBTFUL


def test_after_an_outage_it_goes_on_with_what_is_left(both, server, out):
    server.script = lambda request: failure(503) if len(server.requests) > 3 else None
    with pytest.raises(TemporaryError):
        both(requests_in_flight=1)
    assert (len(redone(out)), ray_caption.status(out)["state"]) == (2, "stopped")
    server.script = lambda request: None
    assert both().fallback.planned == 3
    assert redone(out) == DOUBTFUL


def test_an_output_keeps_its_fallback_but_not_the_server(first, both, server, photos, out):
    both()
    write_strips(photos, [17])
    with pytest.raises(InputError, match="name it in every run"):
        first()
    assert first(max_fallback_share=0).succeeded == 1
    first(endpoint=server.endpoint, max_fallback_share=1)
    assert redone(out) == sorted([*DOUBTFUL, 17])


def test_another_fallback_needs_an_upgrade_which_leaves_the_sure_rows_alone(both, server, out):
    both()
    with pytest.raises(InputError, match="the fallback model"):
        both(fallback="openai:better")
    run = both(fallback="openai:better", upgrade=True)
    assert (run.planned, run.fallback.succeeded) == (0, 5)
    assert ray_caption.status(out)["fallback"]["rows"] == 5


def test_a_trained_model_can_be_either_one(trained_model, tiny_model, tmp_path, out):
    write_photos(tmp_path / "scenes", range(10))
    write_strips(tmp_path / "scenes", [60])
    local.caption(tmp_path / "scenes", out, model=trained_model)
    doubtful = {name for name, row in rows_by_name(out).items() if row["confidence"] < 0.5}
    assert 0 < len(doubtful) < 11
    local.caption(tmp_path / "scenes", out, fallback=tiny_model)
    assert {name for name, row in rows_by_name(out).items() if row["confidence"] is None} == doubtful
    with pytest.raises(InputError, match="gives none"):
        local.caption(tmp_path / "scenes", tmp_path / "other", model=tiny_model, fallback=trained_model)


def test_a_fallback_that_fails_on_most_images_fails_the_run(both, server, photos, out):
    for copy in range(100, 110):
        (photos / f"{copy}.png").write_bytes((photos / "16.png").read_bytes())
    server.script = lambda request: None if request.is_probe else failure(400)
    for _ in range(2):
        with pytest.raises(RayCaptionError, match="fallback failed on 15 of 15"):
            both()
        assert not ray_caption.status(out)["complete"]
    both(max_failed_share=1)
    assert ray_caption.status(out)["complete"]
    server.script = lambda request: None
    assert both(retry_failed=True).fallback.succeeded == 15


def test_a_failed_image_is_sent_again_when_a_value_in_its_prompt_changes(both, server, photos, out):
    server.script = lambda request: failure(400) if "rude" in request.prompt and not request.is_probe else None
    run = functools.partial(local.caption, photos / "list.csv", out, prompt="a {kind}", **both.keywords)
    for kind, note, planned in [("rude", "a", 1), ("rude", "b", 0), ("hat", "b", 1)]:
        (photos / "list.csv").write_text(f"path,kind,note\n16.png,{kind},{note}\n")
        assert run().fallback.planned == planned
    assert redone(out) == [16]


def test_a_persons_caption_is_not_sent_and_survives_another_fallback(first, both, server, out):
    first()
    correct(out, {"16.png": "by hand"})
    both()
    assert sent(server) == DOUBTFUL[1:]
    correct(out, {"18.png": "by hand too"})
    both(fallback="openai:other", upgrade=True)
    assert [rows_by_name(out)[name]["caption"] for name in ("16", "18")] == ["by hand", "by hand too"]
    correct(out, {"16.png": "by hand"}, undo=True)
    both(fallback="openai:other")
    assert redone(out) == [16, 20, 22, 24]


def test_a_refusal_never_replaces_the_first_caption(first, both, server, out):
    first()
    before = rows_by_name(out)
    server.script = lambda request: completion("I'm sorry, I can't help with that.")
    assert both().fallback.succeeded == 0
    assert sent(server) == DOUBTFUL and rows_by_name(out) == before


@pytest.fixture
def told(server, tmp_path, out):
    """A model with keywords, all of whose captions go to a fallback that repeats its prompt."""
    write_photos(tmp_path / "scenes", range(4))
    folder = write_naming_model(tmp_path / "namer", fetch_backbone(str(write_siglip(tmp_path / "siglip"))).spec)
    model = load_model(str(folder))
    width, words = model.description.channels, len(model.description.vocabulary) + len(SPECIAL_TOKENS)
    shapes = {"mean": [width], "centroids": [1, width], "word_surprisal": [words], "weights": [11], "bias": []}
    unsure = Confidence({name: torch.zeros(shape) for name, shape in shapes.items()} | {"familiar": torch.arange(2)})
    replace(model, confidence=unsure.to_bytes()).save(str(tmp_path / "unsure"))
    server.script = lambda request: completion(request.prompt)
    return {"model": tmp_path / "unsure", "precision": "float32"}, {
        "fallback": "openai:seer",
        "endpoint": server.endpoint,
        "min_confidence": 1,
    }


def test_the_fallback_is_told_what_the_first_model_wrote(told, server, tmp_path, out):
    first, second = told
    local.caption(tmp_path / "scenes", out, **first)
    wanted = {name: f"Is {row['caption']} of {', '.join(row['keywords'])}?" for name, row in rows_by_name(out).items()}
    asked = {**first, **second, "prompt": "Is {caption} of {keywords}?"}
    trial = run_estimate(parse(CaptionSettings, {**asked, "input": tmp_path / "scenes"}), local.Watched())
    assert {Path(row["uri"]).stem: row["fallback_caption"] for row in trial.sample} == wanted
    local.caption(tmp_path / "scenes", out, **asked)
    assert {name: row["caption"] for name, row in rows_by_name(out).items()} == wanted
    assert local.caption(tmp_path / "scenes", out, **asked).fallback.planned == 0


def test_a_lists_own_keywords_come_first(told, tmp_path, out):
    (tmp_path / "scenes/list.csv").write_text("file_name,keywords\n0.jpg,mine\n")
    local.caption(tmp_path / "scenes/list.csv", out, **told[0], **told[1], prompt="Of {keywords}")
    assert rows_by_name(out)["0"]["caption"] == "Of mine"


def test_only_a_fallback_has_a_first_caption(server, photos, out):
    with pytest.raises(InputError, match="asks for {caption}"):
        local.caption(photos, out, model="openai:seer", endpoint=server.endpoint, prompt="{caption}")
