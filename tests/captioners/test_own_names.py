"""From a file of names to their vectors, with a tiny SigLIP, and then with the real one."""

import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch

from ray_caption import names as command
from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.name_list import NameList, bundled_names
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.captioners.own_names import load_own_names
from ray_caption.errors import InputError
from ray_caption.images.loading import load_pixels
from ray_caption.models.backbone import Backbone
from ray_caption.models.namer import NO_NAME, Namer
from tests.support.names import TABLE, tiny_names, write_siglip


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return fetch_backbone(str(write_siglip(tmp_path_factory.mktemp("siglip")))).spec


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CAPTION_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def load(tmp_path, siglip):
    def from_text(text, encoding="utf-8", backbone=siglip):
        (tmp_path / "names.txt").write_text(text, encoding)
        return load_own_names(str(tmp_path / "names.txt"), backbone, base=tiny_names(siglip.sha256))

    return from_text


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the network."""
    texts, run = [], TextEncoder._run
    monkeypatch.setattr(TextEncoder, "_run", lambda self, batch: texts.extend(batch) or run(self, batch))
    return texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blank_lines_and_duplicates_are_dropped(load, encoding):
    names = load("Eames  chair\r\n\r\n  éclair\t\r\neames chair\r\n", encoding)
    assert [row.phrase for row in names.names if row.own] == ["an Eames chair", "an éclair"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names.txt has no names"),
        (" \n\n", "names.txt has no names"),
        ("okapi\n\n" + "long " * 20, "names.txt, line 3: 'long long .* is too long"),
        ("okapi\n---\n", "names.txt, line 2: '---' is not a name"),
        ("okapi and more\x07\n", "names.txt, line 1: .* is not a name"),
    ],
)
def test_a_wrong_file_is_explained_before_any_work(load, encoded, text, message):
    with pytest.raises(InputError, match=message):
        load(text)
    assert encoded == []


def test_a_missing_file_and_unfit_backbones_are_explained(load, tmp_path, siglip, tiny_backbone):
    with pytest.raises(InputError, match="There is no file"):
        load_own_names(str(tmp_path), siglip)
    with pytest.raises(InputError, match="has no text encoder"):
        load("okapi", backbone=fetch_backbone(str(tiny_backbone)).spec)
    with pytest.raises(InputError, match="python -m ray_caption.names"):
        load_own_names(str(tmp_path / "names.txt"), siglip)
    with pytest.raises(InputError, match="Restore the weights"):
        load("okapi", backbone=siglip.model_copy(update={"sha256": "0" * 64}))


def test_a_name_is_encoded_once(load, encoded):
    first, second = load("okapi\nquagga"), load("ibex\nquagga")
    assert encoded == ["a photo of an okapi", "a photo of a quagga", "a photo of an ibex"]
    assert np.array_equal(first.vectors[-1], second.vectors[-1])
    assert not np.array_equal(first.vectors[-2], second.vectors[-2])


def test_a_damaged_or_unwritable_cache_only_costs_time(load, tmp_path):
    expected = load("okapi").vectors
    (database,) = (tmp_path / "cache").iterdir()
    database.write_bytes(b"not a database" * 100)
    assert np.array_equal(load("okapi").vectors, expected)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert np.array_equal(load("okapi").vectors, expected)


def test_the_mirror_of_backbones_is_used(siglip, tmp_path, monkeypatch):
    shutil.copytree(siglip.name, tmp_path / "mirror/maker/siglip")
    monkeypatch.setenv("RAY_CAPTION_BACKBONES", str(tmp_path / "mirror"))
    mirrored = siglip.model_copy(update={"name": "maker/siglip"})
    assert np.linalg.norm(TextEncoder(mirrored).encode(["owl"])) == pytest.approx(1, abs=0.01)
    (tmp_path / "mirror/maker/siglip/tokenizer.json").unlink()
    with pytest.raises(InputError, match="tokenizer.json does not exist"):
        TextEncoder(mirrored).encode(["hawk"])


def test_the_command_encodes_a_table_for_any_siglip(siglip, tmp_path):
    (tmp_path / "table.tsv").write_text(TABLE)
    command.main(["--backbone", siglip.name, "--table", str(tmp_path / "table.tsv"), "-o", str(tmp_path / "out")])
    names = NameList.from_bytes((tmp_path / "out").read_bytes())
    assert (names.encoder, names.rows) == (siglip.sha256, tiny_names().rows)
    assert np.allclose(names.vectors[2], TextEncoder(siglip).encode(["a photo of a brambling"]), atol=0.01)


@pytest.mark.slow
def test_fifty_thousand_names(load):
    names = load("\n".join(f"part {number}" for number in range(50_000)))
    namer = Namer(names)
    assert namer.is_own.sum() == 50_000
    assert names.names[namer(namer.vectors[-1:]).subject].own


def test_real_photos_get_our_names_and_the_users(backbone_of, tmp_path):
    source = backbone_of("siglip-fast")
    try:
        TextEncoder(source.spec).count_tokens(["owl"])
    except InputError:
        pytest.skip("the tokenizer is not in the hub's cache; `make backbone` fetches it")
    photos = [
        str(files("skimage") / "data" / name) for name in ["astronaut.png", "rocket.jpg", "page.png", "chelsea.png"]
    ]
    pooled = Backbone(source)(torch.tensor(load_pixels(photos, source.spec.preprocessing)[0])).pooled
    ours = bundled_names(source.spec)
    found = Namer(ours)(pooled)
    subjects = [ours.names[at] for at in found.subject]
    assert [row.name for row in subjects[:2]] == ["astronaut", "rocket"]
    assert ours.index["cat"] in ours.lineage(subjects[3])
    assert found.is_non_photo.tolist() == [False, False, True, False]

    (tmp_path / "names.txt").write_text("Falcon 9\nEames chair\n")
    own = load_own_names(str(tmp_path / "names.txt"), source.spec, only=True)
    assert Namer(own)(pooled).subject.tolist() == [NO_NAME, own.index["Falcon 9"], NO_NAME, NO_NAME]

    rows = slice(None, None, 1000)
    again = TextEncoder(source.spec).encode([row.text for row in ours.rows[rows]])
    assert (again * ours.vectors[rows]).sum(axis=1).min() > 0.99
