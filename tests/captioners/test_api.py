import ast
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray.data
import skimage.data
from PIL import Image

import ray_caption
from ray_caption import BatchCaptioner, Captioner, InputError
from ray_caption.artifacts.model_folder import STARTER_MODEL
from tests.support.scenes import write_photos


@pytest.fixture
def photos(tmp_path):
    return list(write_photos(tmp_path / "photos", range(6)))


def test_every_form_of_an_image_gets_the_batch_jobs_caption(photos, tiny_model, caption, tmp_path):
    caption(photos, tmp_path / "out", alternatives=1)
    rows = pd.read_parquet(tmp_path / "out").set_index("uri").loc[photos]
    captioner = Captioner(tiny_model, alternatives=1)
    found = captioner.caption(photos)
    assert [(c.text, c.topics, c.alternatives) for c in found] == [
        (row.caption, list(row.topics), list(row.alternatives)) for row in rows.itertuples()
    ]
    path = tmp_path / "photos/2.jpg"
    for image in (path, path.read_bytes(), Image.open(path), np.asarray(Image.open(path))):
        assert captioner.caption(image).score == pytest.approx(rows.score.iloc[2], abs=1e-3)
    assert captioner.caption([]) == []


def test_without_a_model_the_classes_and_the_command_agree(backbone_of, cli, tmp_path):
    backbone_of(STARTER_MODEL)
    names = ("chelsea.png", "motorcycle_left.png", "rocket.jpg", "astronaut.png", "coffee.png")
    photos = [str(Path(skimage.data.__path__[0]) / name) for name in names]
    done = cli("caption", *photos, "-o", tmp_path / "out", RAY_ADDRESS="")
    assert done.returncode == 0, done.stderr
    rows = pd.read_parquet(tmp_path / "out").set_index("uri").loc[photos]
    found, batch = Captioner().caption(photos), BatchCaptioner()({"image": photos})
    assert [each.text for each in found] == batch["caption"] == list(rows.caption)
    assert [each.confidence for each in found] == pytest.approx(list(rows.confidence), abs=0.02)


def test_it_imports_no_ray(photos, tiny_model):
    code = f"import ray_caption, sys; ray_caption.Captioner({str(tiny_model)!r}).caption({photos})"
    code += "; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=200).returncode == 0


def test_mistakes_are_named(tiny_model, tmp_path):
    captioner = Captioner(tiny_model)
    for image, message in [(tmp_path / "none.jpg", "none.jpg cannot be read"), (b"<html>", "HTML"), ([3], "it is int")]:
        with pytest.raises(InputError, match=message):
            captioner.caption(image)
    for settings, message in [({"beam": 2}, "beam_size"), ({"min_words": 20}, "below"), ({"device": "tpu"}, "cpu")]:
        with pytest.raises(InputError, match=message):
            Captioner(tiny_model, **settings)


def test_a_setting_of_the_batch_job_is_called_so(tiny_model):
    with pytest.raises(InputError, match="`embeddings` is only for a job"):
        Captioner(tiny_model, embeddings=True)


def test_a_seed_gives_a_photo_the_same_samples_in_any_batch(photos, tiny_model):
    def drawn(images, **settings):
        found = Captioner(tiny_model, sample=True, alternatives=4, **settings).caption(images)
        return [[each.text, *each.alternatives] for each in found]

    first = drawn(photos, seed=1)
    assert drawn(photos[::-2], seed=1) == first[::-2] and drawn(photos, seed=2) != first
    assert any(len(set(own)) > 1 for own in first)
    assert all(len(set(own)) == 1 for own in drawn(photos, temperature=1e-6))


def test_sentence_case(photos, tiny_model):
    plain, cased = (Captioner(tiny_model, sentence_case=on).caption(photos[0]).text for on in (False, True))
    assert cased == plain.capitalize() + "."


def test_in_a_users_own_ray_data_job(ray_cluster, photos, tiny_model, tmp_path):
    (tmp_path / "photos/broken.jpg").write_text("no photo")
    dataset = ray.data.read_binary_files(str(tmp_path / "photos"), include_paths=True).map_batches(
        BatchCaptioner,
        fn_constructor_kwargs={"model": str(tiny_model), "column": "bytes"},
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0.5,
        batch_size=4,
    )
    rows = {row["path"]: row for row in dataset.take_all()}
    assert [rows[path]["caption"] for path in photos] == [each.text for each in Captioner(tiny_model).caption(photos)]
    assert [path for path, row in rows.items() if row["error"]] == [str(tmp_path / "photos/broken.jpg")]


@pytest.mark.ray
@pytest.mark.slow
def test_a_job_on_ray_prints_nothing_of_rays(photos, tiny_model, tmp_path):
    code = f"import ray_caption; ray_caption.caption({photos}, {str(tmp_path / 'out')!r}, model={str(tiny_model)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_every_public_name_has_a_docstring_in_its_source():
    for name in ray_caption.__all__:
        (definition,) = ast.parse(inspect.getsource(getattr(ray_caption, name))).body
        assert ast.get_docstring(definition), name
