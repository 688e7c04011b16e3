"""Archives as macOS, Windows and download tools write them."""

import gzip
import random
import struct
import tracemalloc
import zipfile
import zlib

import pytest

from ray_caption.sources.containers.index import index_container
from ray_caption.sources.containers.zips import read_zip_members
from ray_caption.sources.reading import read_image
from ray_caption.sources.uris import member_uri, parse_uri
from tests.support.scenes import scene_bytes
from tests.support.shards import DEFLATE64, write_tar, zip_bytes


def contents(path):
    index = index_container(str(path), 10**6)
    assert index.problem is None
    return {parse_uri(uri).member: read_image(uri) for uri in index.items["uri"].to_pylist()}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("Été/海.jpg", "utf-8"),
        ("Größe/café.jpg", "cp437"),
        ("São João.jpg", "cp850"),
        ("Фото/море.jpg", "cp866"),
        ("新しいフォルダー/海.jpg", "cp932"),
        ("사진/바다.jpg", "cp949"),
    ],
)
def test_a_zip_without_the_utf8_flag_gives_the_real_names(tmp_path, name, encoding):
    (path := tmp_path / "a.zip").write_bytes(zip_bytes({name.encode(encoding): b"photo"}))
    assert contents(path) == {name: b"photo"}
    as_once_stored = member_uri("zip", name.encode(encoding).decode("cp437"), str(path))
    assert read_image(as_once_stored) == b"photo"


def test_a_name_that_the_zip_repeats_in_unicode_is_believed(tmp_path):
    written, real = "θάλασσα.jpg".encode("cp737"), "θάλασσα.jpg".encode()
    extra = struct.pack("<HHBI", 0x7075, 5 + len(real), 1, zlib.crc32(written)) + real
    (tmp_path / "a.zip").write_bytes(zip_bytes({written: b"photo"}, extra=extra))
    assert contents(tmp_path / "a.zip") == {"θάλασσα.jpg": b"photo"}


def test_deflate64_is_read(tmp_path):
    photos = {"0.jpg": scene_bytes(0), "1.bmp": b"".join(map(scene_bytes, range(50))) * 2 + bytes(100_000)}
    (tmp_path / "a.zip").write_bytes(zip_bytes({name.encode(): data for name, data in photos.items()}, DEFLATE64))
    assert contents(tmp_path / "a.zip") == photos


def test_deflate64_keeps_no_member_in_memory(tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_bytes({b"0.jpg": random.Random(0).randbytes(10**6)}, DEFLATE64))
    tracemalloc.start()
    sizes = list(map(len, read_zip_members(str(tmp_path / "a.zip"), ["0.jpg"] * 5, 10**7)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes == [10**6] * 5 and held < 2 * 10**6


def test_a_zips_directory_is_parsed_once_for_many_tasks_and_again_when_it_changes(tmp_path, monkeypatch):
    parsed, real = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: parsed.append(file) or real(file))
    for times, content in enumerate([b"old", b"newer"], 1):
        (tmp_path / "a.zip").write_bytes(zip_bytes({b"%d.jpg" % number: content for number in range(5)}))
        for number in range(5):
            assert list(read_zip_members(str(tmp_path / "a.zip"), [f"{number}.jpg"], 100)) == [content]
        assert len(parsed) == times


def test_a_tar_without_members_is_empty_and_not_damaged(tmp_path):
    assert contents(write_tar(tmp_path / "a.tar", [])) == {}


def test_a_gzipped_shard_is_refused_by_its_compression(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("0.jpg", scene_bytes(0))])
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert "is compressed with gzip. Unpack it" in str(index_container(str(path), 10**6).problem)
