import numpy as np
import pytest

from ray_caption.artifacts.model_folder import load_model
from ray_caption.artifacts.name_list import (
    BUNDLED_NAMES,
    SCORING_FILE,
    TABLE_FILE,
    VECTORS_FILE,
    NameList,
    Scoring,
    bundled_names,
    parse_table,
)
from ray_caption.errors import DamagedFileError, InputError
from tests.support.names import WIDTH, spare_axes, tiny_names


@pytest.fixture(scope="module")
def bundled():
    return bundled_names(load_model("siglip-fast").description.backbone)


def test_a_list_comes_back_from_its_bytes():
    names = tiny_names().with_own(["quagga"], spare_axes(1), only=True)
    back = NameList.from_bytes(names.to_bytes())
    assert (back.rows, back.id, back.only_own, back.scoring) == (names.rows, names.id, True, names.scoring)
    assert np.array_equal(back.vectors, names.vectors)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-20] + bytes(20)])
def test_damaged_bytes_are_named(damage):
    with pytest.raises(DamagedFileError, match="names.safetensors is damaged"):
        NameList.from_bytes(damage(tiny_names().to_bytes()), "names.safetensors")


def test_int8_keeps_the_directions():
    names = tiny_names()
    vectors = np.random.default_rng(0).normal(size=(len(names.rows), WIDTH)).astype(np.float32)
    kept = NameList.of("", names.rows, vectors, names.scoring).vectors
    assert np.allclose(kept, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), atol=0.004)


def test_the_id_follows_the_names_and_not_a_processors_rounding():
    names, axis = tiny_names(), spare_axes(1)
    own = names.with_own(["quagga"], axis)
    others = [names, tiny_names("other"), names.with_own(["okapi"], axis), names.with_own(["quagga"], axis, only=True)]
    assert len({each.id for each in [own, *others]}) == 5
    assert names.with_own(["quagga"], axis + 0.01).id == own.id


@pytest.mark.parametrize(
    ("name", "phrase", "plural"),
    [
        ("ibex", "an ibex", "ibexes"),
        ("basmati rice", "basmati rice", "basmati rice"),
        ("skinny jeans", "skinny jeans", "skinny jeans"),
        ("Iberian Wolf", "an Iberian Wolf", "Iberian Wolves"),
        ("little owls", "little owls", "little owls"),
    ],
)
def test_a_users_name_is_spelled_like_ours(name, phrase, plural):
    row = tiny_names().own_row(name)
    assert (row.phrase, row.plural) == (phrase, plural)


def test_a_name_that_we_have_becomes_the_users():
    ours = tiny_names()
    names = ours.with_own(["Bird", "wolves", "quagga"], spare_axes(3))
    assert [row.name for row in names.names if row.own] == ["Bird", "wolf", "quagga"]
    assert len(names.rows) == len(ours.rows) + 1
    assert names.names[ours.index["owl"]].general == "Bird"
    assert np.array_equal(names.vectors[-1], spare_axes(3)[2])


def test_a_users_name_takes_the_place_of_an_obscure_row():
    names = tiny_names().with_own(["brambling"], spare_axes(1))
    assert [(row.name, row.general) for row in names.rows if "brambling" in row.text] == [("brambling", "bird")]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name\tplural\n", "has no names"),
        ("name\tplural\tform\nowl\towls\nrice\trice\theap\n", "line 3: form"),
        ("name\tplural\nowl\towls\tmore\n", "line 2: extra cells"),
        ("name\tplural\tgeneral\nowl\towls\tbird\nbird\tbirds\towl\n", "'owl' falls back to 'bird'"),
    ],
)
def test_a_wrong_table_is_explained(table, message):
    with pytest.raises(InputError, match=message):
        parse_table(table, "names.tsv")


def test_the_bundled_vectors_were_packed_from_the_table_and_constants_beside_them(bundled):
    assert list(bundled.rows) == parse_table((BUNDLED_NAMES / TABLE_FILE).read_text(), TABLE_FILE)
    assert bundled.scoring == Scoring.load(str(BUNDLED_NAMES / SCORING_FILE))
    assert (BUNDLED_NAMES / VECTORS_FILE).stat().st_size < 4_000_000


def test_both_siglip_models_share_the_bundled_names(bundled):
    assert bundled_names(load_model("siglip").description.backbone) is bundled
    assert bundled_names(load_model("resnet50").description.backbone) is None


def test_the_bundled_table_has_no_row_twice(bundled):
    assert len({row.text for row in bundled.rows}) == len(bundled.rows)
    assert len({row.name.lower() for row in bundled.names}) == len(bundled.names) > 4000
