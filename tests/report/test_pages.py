"""Both pages in a real headless Chromium."""

import io

import pyarrow as pa
import pytest

import ray_caption
from ray_caption import InputError
from ray_caption.artifacts.caption_output import caption_table_with
from ray_caption.artifacts.recipe import Recipe
from ray_caption.captioners.loaded_model import LoadedModel
from ray_caption.images.loading import load_pixels
from ray_caption.pages.gallery import write_gallery
from ray_caption.storage.tables import conform
from tests.support.scenes import scene_bytes, write_photos
from tests.support.tiny import write_model

NASTY = "<img src=x onerror=alert(1)>\"'&.jpg"


@pytest.fixture
def visit(browser):
    """Opens a file at a phone's width, and afterwards checks that it asked for nothing and raised nothing."""
    page, problems = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_page(path):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        return page

    yield open_page
    page.close()
    assert problems == []


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(3))
    (tmp_path / "photos" / NASTY).write_bytes(scene_bytes(7))
    (tmp_path / "photos/<b>broken.jpg").write_text("no photo")
    return tmp_path / "photos"


def test_explain_by_keyboard(visit, photos, tiny_model, tmp_path, caplog):
    assert ray_caption.explain(photos, tmp_path / "page.html", model=tiny_model, min_words=3) == 4
    assert "left out" in caplog.text
    page, expected = (
        visit(tmp_path / "page.html"),
        ray_caption.Captioner(tiny_model, min_words=3).caption(photos / "0.jpg"),
    )
    first = page.locator("#photo-1")
    assert first.locator("label").all_inner_texts() == expected.text.split()
    assert NASTY in page.locator("#photo-4 h2").inner_text()

    words = expected.text.split()
    opening = next((place for place, word in enumerate(words) if word in expected.topics), 0)
    assert first.locator("input").nth(opening).is_checked()
    page.keyboard.press("Tab")
    shown = first.locator(".word:visible")
    before = shown.inner_html()
    page.keyboard.press("ArrowRight")
    assert first.locator("input").nth((opening + 1) % len(words)).is_checked() and shown.inner_html() != before
    assert shown.locator("h3").all_inner_texts() == ["Photo", "Input attention", "Output attention", "Topics", "Gate"]
    topics = shown.locator("table").first
    assert topics.locator("th").all_inner_texts() == expected.topics
    assert sum(map(float, topics.locator("td").all_inner_texts())) == pytest.approx(1, abs=0.011)
    assert shown.locator(".photo").nth(1).evaluate("e => getComputedStyle(e).backgroundImage").count("data:image") == 2


@pytest.mark.parametrize("fusion", ["attention", "max"])
def test_explain_shows_semantic_attentions_attributes(visit, photos, tiny_backbone, tmp_path, fusion):
    model = write_model(tmp_path / "model", tiny_backbone, decoder="attfcn", fusion=fusion)
    ray_caption.explain(photos / "0.jpg", tmp_path / "page.html", model=model, min_words=2)
    page = visit(tmp_path / "page.html")
    page.locator("label").nth(1).click()
    titles = page.locator(".word:visible h3").all_inner_texts()
    assert titles == ["Photo", "Attributes, at the input", "Attributes, at the output"]


def test_a_photo_is_explained_alike_alone_and_among_others(trained_model, tmp_path):
    uris, loaded = list(write_photos(tmp_path / "photos", range(12))), LoadedModel(trained_model, precision="float32")
    pixels, _ = load_pixels(uris, loaded.spec.inputs)
    together = loaded.predictor.traces(pixels, uris)
    assert len({trace.caption for trace in together}) > 1
    for place, trace in enumerate(together):
        (alone,) = loaded.predictor.traces(pixels[place : place + 1], [uris[place]])
        assert (trace.caption, trace.words, trace.topics) == (alone.caption, alone.words, alone.topics)
        assert trace.confidence == pytest.approx(alone.confidence, abs=1e-3)
        for kind, weights in alone.weights.items():
            assert trace.weights[kind] == pytest.approx(weights, abs=1e-3)


def test_explain_overwrites_no_photo(photos, tiny_model):
    with pytest.raises(InputError, match="End it in .html"):
        ray_caption.explain(photos / "0.jpg", photos / "1.jpg", model=tiny_model)


def test_the_gallery(visit, photos, caption, tiny_model, tmp_path):
    caption(photos, tmp_path / "out")
    (photos / "2.jpg").unlink()
    assert ray_caption.export(tmp_path / "out", "html", tmp_path / "gallery.html") == 5
    page = visit(tmp_path / "gallery.html")
    assert str(tiny_model) in page.locator("#models").inner_text()
    assert page.locator("#sample figure").count() == 4 and page.locator("#sample .gone").count() == 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert NASTY in page.locator("#sample").inner_text()
    scores = [float(text.split()[0]) for text in page.locator("#doubtful small").all_inner_texts()]
    assert scores == sorted(scores)
    assert "corrupt: 1" in (errors := page.locator("#errors").inner_text()) and "<b>broken.jpg" in errors


def test_the_gallery_does_not_grow_with_the_rows():
    def size(rows):
        numbers = range(rows)
        columns = {
            "uri": [f"/none/{n:07}.jpg" for n in numbers],
            "caption": [f"caption {n:07}" for n in numbers],
            "score": [-n / rows for n in numbers],
            "topics": [[f"{n:07}"] for n in numbers],
            "model_id": ["0123"] * rows,
            "error": ["It is broken." if n % 2 else None for n in numbers],
            "error_kind": ["corrupt" if n % 2 else None for n in numbers],
        }
        columns["confidence"] = [0.25] * rows
        table, page = conform(pa.table(columns), caption_table_with("", []).schema), io.BytesIO()
        recipe = Recipe(models=["0123"], names=[], decoding={})
        assert write_gallery((table.slice(at, 500) for at in numbers[::500]), table.schema, page, recipe) == rows
        return page.tell()

    assert size(30_000) - size(300) < 50


def test_the_gallery_is_searched_and_sorted_and_shows_references(visit, photos, tmp_path):
    captions = {"a man": 0.7, "a woman": 0.9, f"a man and {NASTY}": 0.2}
    columns = {"uri": [str(photos / f"{number}.jpg") for number in range(3)], "caption": list(captions)}
    columns |= {"confidence": list(captions.values()), "captions": [[NASTY, "by a person"], [], None]}
    schema = caption_table_with("", [pa.field("captions", pa.list_(pa.string()))]).schema
    table = conform(pa.table(columns | {"topics": [[]] * 3, "model_id": ["0123"] * 3}), schema)
    with open(tmp_path / "gallery.html", "wb") as file:
        write_gallery([table], schema, file, Recipe(models=["0123"], names=[], decoding={}))
    page = visit(tmp_path / "gallery.html")

    def shown():
        return [captions[text.split("\n")[0]] for text in page.locator("#sample figcaption:visible").all_inner_texts()]

    assert page.locator("#sample .references li").all_inner_texts() == [NASTY, "by a person"]
    page.get_by_label("Order").select_option("most")
    assert shown() == [0.9, 0.7, 0.2]
    page.get_by_label("Order").select_option("least")
    for words, expected in {"MAN": [0.2, 0.7], "<img man": [0.2], "(": [0.2], "zebra": [], "": [0.2, 0.7, 0.9]}.items():
        page.get_by_label("Search these captions").fill(words)
        assert shown() == expected and page.locator("output").inner_text().startswith(f"{len(expected)} of 3")
