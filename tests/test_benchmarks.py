"""A benchmark measures what it says."""

import os

import pytest

from benchmarks.breadth import planning


def test_the_rerun_finds_the_new_images_without_looking_for_its_made_up_photos(tmp_path, monkeypatch):
    planning.write_inputs(tmp_path, 10_100)
    monkeypatch.chdir(tmp_path)
    asked, real = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: asked.append(str(path)) or real(path, **options))
    with pytest.raises(SystemExit) as stopped:
        exec(planning.FIND_NEW, {})
    assert stopped.value.code == 0
    planning.check_found(tmp_path / "ours.parquet", 10_100)
    assert asked and not [path for path in asked if path.endswith(".jpg")]
