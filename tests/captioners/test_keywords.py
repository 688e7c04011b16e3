"""Keywords and the user's own names, through `caption` and `Captioner`."""

from importlib.resources import files

import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.model_folder import STARTER_MODEL, load_model
from ray_caption.models.captioning_model import CaptioningModel
from tests.support import local
from tests.support.names import write_naming_model, write_siglip
from tests.support.scenes import write_photos

SAMPLES = files("skimage.data")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("naming")
    return write_naming_model(folder / "model", fetch_backbone(str(write_siglip(folder / "siglip"))).spec)


@pytest.fixture
def names(tmp_path):
    write_photos(tmp_path / "photos", range(3))
    (tmp_path / "names.txt").write_text("Acme kite\nbeach ball\n")
    return tmp_path / "names.txt"


def test_an_output_keeps_its_names_and_redoes_its_rows_for_others(model, names, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "out"
    assert local.caption(photos, out, model=model, names=names).succeeded == 3
    names.write_text("\nbeach ball\n\nAcme kite")
    assert local.caption(photos, out).planned == 0, "these are the same names"
    for changed in ({"only_names": True}, {"model": model}):
        with pytest.raises(InputError, match="made with own names .*upgrade=True"):
            local.caption(photos, out, **changed)
    names.write_text("Acme kite\n")
    with pytest.raises(InputError, match="made with own names .*upgrade=True"):
        local.caption(photos, out)
    assert local.caption(photos, out, upgrade=True).succeeded == 3


def test_the_captioner_classes_give_the_outputs_keywords(model, names, tmp_path):
    local.caption(tmp_path / "photos", tmp_path / "out", model=model, names=names)
    rows = pd.read_parquet(tmp_path / "out")
    captions = ray_caption.Captioner(model, names=names).caption(list(rows.uri))
    assert [each.keywords for each in captions] == list(map(list, rows.keywords))
    assert [each.text for each in captions] == list(rows.caption)
    batch = ray_caption.BatchCaptioner(model, names=names)({"image": list(rows.uri)})
    assert batch["keyword_scores"] == [pytest.approx(scores, abs=1e-4) for scores in rows.keyword_scores]


@pytest.mark.parametrize(
    ("text", "settings", "cause"), [("\n", {}, "has no names"), (None, {"only_names": True}, "needs a file")]
)
def test_wrong_names_are_refused_before_any_row(model, names, tmp_path, text, settings, cause):
    if text:
        names.write_text(text)
        settings = {"names": names}
    with pytest.raises(InputError, match=cause):
        local.caption(tmp_path / "photos", tmp_path / "out", model=model, **settings)
    assert not list(tmp_path.glob("out/part-*"))


def real_rows(output, *photos, **settings):
    local.caption([str(SAMPLES / photo) for photo in photos], output, **settings)
    return local.rows_by_name(output)


def test_the_starter_names_what_coco_lacks(backbone_of, tmp_path):
    backbone_of(STARTER_MODEL)
    rows = real_rows(tmp_path / "out", "astronaut.png", "rocket.jpg", "page.png")
    for name in ("astronaut", "rocket"):
        assert name in rows[name]["caption"].split() and name in rows[name]["keywords"]
        assert rows[name]["keyword_scores"] == sorted(rows[name]["keyword_scores"], reverse=True)
    assert rows["page"]["caption"] in ("a page of text", "a document", "text")


def test_the_users_name_reaches_its_photo_and_no_other(backbone_of, tmp_path):
    backbone_of(STARTER_MODEL)
    (tmp_path / "names.txt").write_text("SpaceX Falcon 9\nsoy sauce dispenser\n")
    for only in (False, True):
        rows = real_rows(
            tmp_path / str(only), "rocket.jpg", "chelsea.png", names=tmp_path / "names.txt", only_names=only
        )
        assert "a SpaceX Falcon 9" in rows["rocket"]["caption"] and "SpaceX Falcon 9" in rows["rocket"]["keywords"]
        assert "cat" in rows["chelsea"]["caption"].split() and "soy" not in rows["chelsea"]["caption"]
        assert (rows["chelsea"]["keywords"] == []) == only


def test_a_model_that_copies_no_names_still_gets_keywords(backbone_of, tmp_path):
    backbone_of(STARTER_MODEL)
    description = load_model(STARTER_MODEL).description
    CaptioningModel(description.model_copy(update={"copying": None})).to_stored({}).save(str(tmp_path / "model"))
    row = real_rows(tmp_path / "out", "rocket.jpg", model=tmp_path / "model")["rocket"]
    assert "rocket" in row["keywords"]
