import json

import pytest

from ray_caption import InputError
from ray_caption.artifacts.migrations import topic_settings_to_hash
from ray_caption.artifacts.training_run import TrainingRun
from ray_caption.config.settings import TopicSettings
from ray_caption.storage.documents import Document


class Note(Document):
    MIGRATIONS = (lambda note: note.update(text=note.pop("words")), lambda note: note.update(text=note["text"] + "!"))

    text: str


@pytest.mark.parametrize(
    "stored",
    [{"format_version": 1, "words": "a"}, {"format_version": 2, "text": "a"}, {"format_version": 3, "text": "a!"}],
)
def test_a_document_takes_the_steps_after_its_version(stored):
    note = Note.from_bytes(json.dumps(stored).encode(), "note.json")
    assert json.loads(note.to_bytes()) == {"format_version": 3, "text": "a!"}


@pytest.mark.parametrize("fields", [{}, {"model": 3}, {"model": {}, "train": {"epochs": "many"}}])
def test_an_old_document_that_a_step_cannot_read_is_called_damaged(fields):
    with pytest.raises(InputError, match="run.json is damaged"):
        TrainingRun.from_bytes(json.dumps({"format_version": 1, **fields}).encode(), "run.json")


def test_a_topic_sets_id_outlives_added_and_deleted_settings():
    today = TopicSettings().model_dump(exclude={"file", "model", "word_list"})
    hashed = topic_settings_to_hash(today, today)
    later = {name: value for name, value in today.items() if name != "neighbours"} | {"sharpness": 1}
    assert topic_settings_to_hash(later, later) == hashed
    assert topic_settings_to_hash(later | {"sharpness": 2}, later) != hashed
    assert topic_settings_to_hash(today | {"keep": 5}, today | {"keep": 5}) != hashed, "a changed default counts"
