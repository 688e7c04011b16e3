import pytest
import torch

from ray_caption.models.namer import MAX_KEYWORDS, NO_NAME, Namer
from tests.support.names import WIDTH, image, spare_axes, tiny_names

NAMES = tiny_names()


def said(names, cosines):
    """The subject and the keywords of one image."""
    found = Namer(names)(image(names, cosines))
    spoken = {at: row.name for at, row in enumerate(names.names)} | {NO_NAME: None}
    return spoken[found.subject.item()], [spoken[at] for at in found.keywords[0].tolist() if at != NO_NAME]


@pytest.mark.parametrize(
    ("cosines", "subject"),
    [
        ({"owl": 0.14, "hawk": 0.1}, "owl"),
        ({"owl": 0.141, "hawk": 0.14, "eagle": 0.14}, "bird"),
        ({"owl": 0.14, "hawk": 0.14, "eagle": 0.14, "rice": 0.143}, "bird"),
        ({"a brambling": 0.14}, "bird"),
        ({"barn owl": 0.14}, "owl"),
        ({"ocelot": 0.14}, "ocelot"),
        ({"wolf": 0.14, "animal": 0.145}, "wolf"),
        ({"animal": 0.14}, "animal"),
    ],
)
def test_the_subject_is_as_specific_as_is_safe(cosines, subject):
    assert said(NAMES, cosines)[0] == subject


def test_keywords_give_the_general_names_beside_a_specific_one():
    assert set(said(NAMES, {"barn owl": 0.14})[1]) == {"bird", "owl", "barn owl"}


def test_each_sense_of_a_name_has_its_own_general_name():
    assert set(said(NAMES, {"a crane, the bird": 0.14})[1]) == {"crane", "bird"}
    assert set(said(NAMES, {"a construction crane": 0.14})[1]) == {"crane", "machine"}


def test_a_second_thing_is_a_keyword():
    assert set(said(NAMES, {"wolf": 0.14, "jeans": 0.12})[1]) == {"wolf", "jeans"}


def test_keywords_are_best_first_and_padded_and_the_subject_has_its_keywords_score():
    found = Namer(NAMES)(image(NAMES, {"owl": 0.14, "rice": 0.12}))
    scores, keywords = found.keyword_scores[0], found.keywords[0].tolist()
    assert scores.shape == (MAX_KEYWORDS,)
    assert scores.tolist() == sorted(scores.tolist(), reverse=True)
    assert (scores == 0).tolist() == [at == NO_NAME for at in keywords] == [False] * 3 + [True] * 5
    assert found.subject_probability[0] == scores[keywords.index(NAMES.index["owl"])]
    assert scores[keywords.index(NAMES.index["bird"])] >= found.subject_probability[0]


def test_a_non_photo_is_called_by_its_kind():
    chart = {"bar chart": 0.14, "pie chart": 0.139, "wolf": 0.141}
    pooled = torch.cat([image(NAMES, chart), image(NAMES, {"bar chart": 0.13, "wolf": 0.14})])
    found = Namer(NAMES)(pooled)
    assert found.is_non_photo.tolist() == [True, False]
    assert found.subject.tolist() == [NAMES.index["bar chart"], NAMES.index["wolf"]]


def test_own_names_compete_with_ours():
    names = NAMES.with_own(["quagga"], spare_axes(1))
    assert said(names, {"quagga": 0.14, "wolf": 0.12})[0] == "quagga"
    assert said(names, {"quagga": 0.06, "wolf": 0.14}) == ("wolf", ["wolf"])
    assert Namer(names).is_own.tolist() == [False] * len(NAMES.names) + [True]


def test_with_only_own_names_ours_are_silent_rivals():
    names = NAMES.with_own(["quagga", "bird"], spare_axes(2), only=True)
    assert said(names, {"quagga": 0.14, "wolf": 0.13}) == ("quagga", ["quagga"])
    assert said(names, {"quagga": 0.06, "wolf": 0.14}) == (None, [])
    assert said(names, {"barn owl": 0.14}) == ("bird", ["bird"])
    assert Namer(names)(image(names, {"wolf": 0.14})).subject_probability == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_length_and_type_of_a_vector_and_its_batch_change_nothing(dtype):
    namer = Namer(NAMES)
    images = [image(NAMES, {"owl": 0.14, "rice": 0.12}), image(NAMES, {"jeans": 0.12})]
    with torch.autocast("cpu"):
        together = namer((17 * torch.cat(images)).to(dtype))
    for at, alone in enumerate(map(namer, images)):
        assert together.subject[at] == alone.subject[0]
        assert torch.allclose(together.keyword_scores[at], alone.keyword_scores[0], atol=0.02)


def test_no_images_and_broken_vectors_give_numbers():
    assert Namer(NAMES)(torch.zeros(0, WIDTH)).keywords.shape == (0, MAX_KEYWORDS)
    found = Namer(NAMES)(torch.tensor([0, torch.nan, torch.inf])[:, None].expand(3, WIDTH))
    assert found.keyword_scores.isfinite().all() and found.subject_probability.isfinite().all()


@pytest.mark.parametrize("only", [False, True])
def test_it_never_reads_a_value_back_from_the_device(only):
    """The meta device has shapes and no values."""
    namer = Namer(NAMES.with_own(["quagga"], spare_axes(1), only)).to("meta")
    assert namer(torch.empty(3, WIDTH, device="meta")).keywords.shape == (3, MAX_KEYWORDS)
