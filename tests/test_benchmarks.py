"""A benchmark measures what it says."""

import os

import pytest

from benchmarks import rerun


def test_the_rerun_finds_the_new_images_without_looking_for_its_made_up_photos(tmp_path, monkeypatch):
    rerun.make_up(tmp_path, 10_000)
    asked, real = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: asked.append(str(path)) or real(path, **options))
    with pytest.raises(SystemExit) as stopped:
        rerun.find_new(tmp_path, 10_000)
    assert stopped.value.code is False
    assert asked and not [path for path in asked if path.endswith(".jpg")]
