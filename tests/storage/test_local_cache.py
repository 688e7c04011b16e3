import os

from ray_caption.storage import local_cache
from ray_caption.storage.local_cache import read_cached, write_cached


def test_the_longest_unused_files_of_a_kind_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CAPTION_CACHE", str(tmp_path))
    monkeypatch.setattr(local_cache, "_MAX_BYTES", 450)
    (tmp_path / "other.sqlite").write_bytes(bytes(1000))
    for age, name in enumerate("abcd"):
        write_cached(f"{name}.model", name.encode() * 100)
        os.utime(tmp_path / f"{name}.model", (age, age))
    assert read_cached("a.model") == b"a" * 100
    write_cached("e.model", b"e" * 100)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "e", "other"]
