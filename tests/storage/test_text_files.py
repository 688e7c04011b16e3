import logging

import pytest

from ray_caption.storage.text_files import open_lines, read_text

FRENCH = "image,caption\n1.jpg,un café près de la fenêtre\n2.jpg,déjà vu\n"
CASES = [
    *((FRENCH, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
    ("image,caption\n1.jpg,a dog’s “toy” – red\n", "cp1252"),
    ("image,caption\n1.jpg,собака бежит по зелёной траве\n", "cp1251"),
    ("image,caption\n1.jpg,一只狗在草地上奔跑\n2.jpg,两个孩子在海边玩耍\n", "gbk"),
    ("image,caption\n1.jpg,犬が芝生の上を走っている\n", "shift_jis"),
    ("café.jpg\n", "cp1252"),
    ("0.jpg,déjà vu", "cp1252"),
    ("é", "utf-8"),
    ("plain.jpg\n", "utf-8"),
    ("", "utf-8"),
    ("plain.jpg\n" * 50_000 + "café au lait.jpg\n", "cp1252"),
    ("plain.jpg\n" * 200_000 + "café.jpg\n", "utf-8"),
    ("plain.jpg\n" * 200_000 + "café.jpg\n", "cp1252"),
    ("x" * (2**20 - 1) + "é\n", "utf-8"),  # The first accent lies across two blocks.
    ("plain.jpg\n" * 100_000 + "café.jpg\n", "utf-16-le"),
    ("x" + "é" * 2**19 + "\n", "utf-8"),  # The sample ends in the middle of a character.
]


@pytest.mark.parametrize(("text", "encoding"), CASES, ids=[f"{len(text)}-{encoding}" for text, encoding in CASES])
def test_text_reads_back_and_any_other_encoding_than_unicode_is_named(tmp_path, caplog, text, encoding):
    caplog.set_level(logging.INFO, "ray_caption")
    (tmp_path / "file").write_bytes(text.encode(encoding))
    with open_lines(str(tmp_path / "file")) as lines:
        same = "".join(lines) == read_text(str(tmp_path / "file")) == text
    assert same
    assert caplog.text.count("is not Unicode") == (not encoding.startswith("utf"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_whole_wherever_a_block_ends(tmp_path, monkeypatch, end):
    monkeypatch.setattr("ray_caption.storage.text_files._BLOCK_BYTES", 7)
    lines = ["x" * length + end for length in range(20)] + ["a\u2028b"]
    (tmp_path / "file").write_bytes("".join(lines).encode())
    with open_lines(str(tmp_path / "file")) as found:
        assert list(found) == lines
