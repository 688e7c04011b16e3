"""A model that knows things on grass, sand and water is taught another wording for the water alone."""

import csv
import re
import shutil

import pytest

import ray_caption
from ray_caption.artifacts import model_folder
from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.search import Search, Trial
from ray_caption.artifacts.workdir import WorkDir
from ray_caption.config.job_file import load_job
from ray_caption.distributed.executors import RayExecutor
from ray_caption.tuning.search_folder import topics_to_pin
from tests.support import local
from tests.support.scenes import write_dataset, write_photos
from tests.support.tiny import SIZES

TAUGHT = "a boat on the sea"


@pytest.fixture(scope="module")
def start(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("start")
    ray_caption.prepare(write_dataset(folder / "data", 192, 36), folder / "work", min_count=1)
    local.extract(folder / "work", model=tiny_model)
    return local.train(folder / "work", model=SIZES, epochs=8, patience=8, learning_rate=0.02).model


@pytest.fixture
def teach(start, tmp_path, work):
    photos = [path for path, own in write_photos(tmp_path / "own", range(300, 420)).items() if "water" in own]

    def run(caption=TAUGHT, **settings):
        with open(tmp_path / "captions.csv", "w", newline="") as file:
            csv.writer(file).writerows([("file_name", "caption"), *((photo, caption) for photo in photos)])
        ray_caption.prepare(tmp_path / "captions.csv", work, min_count=1)
        local.extract(work, model=start)
        if settings.pop("after_topics", False):
            local.topics(work, folds=1)
        return local.train(
            work, **{"start_from": start, "epochs": 20, "patience": 20, "learning_rate": 0.02} | settings
        )

    return run


def lost_on_the_card(model):
    with open(f"{model}/README.md") as card:
        return int(re.search(r"CIDEr went from the start's .*\n.* other subjects, (\d+)%", card.read())[1])


def test_it_learns_the_new_subject_and_keeps_the_others(start, teach, tmp_path):
    photos = write_photos(tmp_path / "new", range(600, 660))
    waters, others = ([path for path, own in photos.items() if ("water" in own) == is_it] for is_it in (True, False))
    plain, default = teach(name="plain", replay=0).model, teach().model

    def kept(model):
        captions = ray_caption.Captioner(model).caption(others)
        return [each for each, path in zip(captions, others, strict=True) if each.text[-5:] == photos[path][-5:]]

    assert sum(each.text == TAUGHT for each in ray_caption.Captioner(default).caption(waters)) >= 0.9 * len(waters)
    before, after = kept(start), kept(default)
    assert len(before) >= len(after) >= 0.9 * len(others) and len(kept(plain)) < 0.5 * len(others)
    sure_before, sure_after = (sum(each.confidence for each in some) / len(some) for some in (before, after))
    assert sure_after == pytest.approx(sure_before, abs=0.15)
    assert lost_on_the_card(default) < 25 < lost_on_the_card(plain)


def test_the_starts_topics_stay_unless_others_are_asked_for(start, teach):
    def topic_words(**settings):
        return load_model(teach(epochs=1, after_topics=True, **settings).model).description.topic_words

    assert topic_words() == load_model(start).description.topic_words
    assert "boat" in topic_words(name="plain", replay=0)


def test_a_search_takes_the_same_topics_unless_it_began_on_others(start, teach, work):
    trained = load_model(teach(epochs=1, after_topics=True).model).description.training["topic_set"]
    folder = WorkDir(str(work))
    latest, job = folder.latest("topics"), load_job(None, {"train.start_from": start})
    assert topics_to_pin(folder, job) == trained != latest

    begun = Search(data="", fixed={"train.topic_set": latest}, space={}, trials=[Trial(number=1, values={})])
    begun.save(str(work / "runs/tune/search.json"))
    assert topics_to_pin(folder, job) == latest
    assert topics_to_pin(folder, load_job(None, {"train.start_from": start, "tune.overwrite": True})) == trained


def test_another_language_is_learned_for_all_photos(teach, tmp_path):
    captioner = ray_caption.Captioner(teach("ein boot auf dem meer").model)
    captions = captioner.caption(list(write_photos(tmp_path / "new", range(600, 612))))
    assert not any("grass" in each.text or "sand" in each.text for each in captions)


def test_a_stopped_run_resumes_to_the_same_model(teach):
    def stop(step, steps):
        if step == 3:
            raise KeyboardInterrupt

    settings = {"epochs": 3, "checkpoint_minutes": 0}
    with pytest.raises(KeyboardInterrupt):
        teach(executor=local.Watched(stop), **settings)
    assert load_model(teach(**settings).model).id == load_model(teach(name="whole", **settings).model).id


def test_a_run_whose_bundled_start_was_replaced_still_finishes(start, teach, tmp_path, monkeypatch):
    def stop(step, steps):
        if step == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(model_folder, "_BUNDLED", tmp_path / "bundled")
    shutil.copytree(start, tmp_path / "bundled/tiny")
    other = teach("a ship on the sea", name="other", epochs=3).model
    settings = {"start_from": "tiny", "epochs": 4, "checkpoint_minutes": 0}
    with pytest.raises(KeyboardInterrupt):
        teach(executor=local.Watched(stop), **settings)
    shutil.copytree(other, tmp_path / "bundled/tiny", dirs_exist_ok=True)
    model = load_model(teach(**settings).model)
    assert model.confidence and model.description.started_from.id == load_model(start).id


@pytest.mark.slow
def test_two_workers_replay_together(ray_cluster, teach):
    model = teach(executor=RayExecutor(), workers=2, epochs=6).model
    assert lost_on_the_card(model) < 25
