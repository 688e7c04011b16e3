import pytest

from ray_caption.text.names import NameSpeller, find_names
from ray_caption.text.tokens import sentence_case

CAPTIONS = [
    "A can of Red Bull on a red table.",
    "Two cans of Red Bull. One is red.",
    "A bull in a field, with a red tag.",
    "iPhone on a desk",
    "A man holds an iPhone.",
    "A dog with a Frisbee.",
    "A dog with a Frisbee.",
    "A boy throws a frisbee.",
    "A DOG ON A DESK",
    "A Dog On A Desk",
    "Two dogs in Paris.",
]


def test_a_name_is_what_nearly_always_has_capitals():
    assert find_names(CAPTIONS) == ["Red Bull", "iPhone"]


def test_only_whole_words_are_respelled_and_the_longest_name_wins():
    spell = NameSpeller(["Red Bull", "York", "New York", "iPhone"])
    assert (
        spell("a red bull's logo in new york by a red bulldozer") == "a Red Bull's logo in New York by a red bulldozer"
    )
    assert NameSpeller([])("a dog") == "a dog"


@pytest.mark.parametrize(
    ("caption", "sentence"),
    [("a dog", "A dog."), ("iPhone on a desk", "iPhone on a desk."), ('A sign says "Stop!"', 'A sign says "Stop!"')],
)
def test_sentence_case_changes_only_what_is_lacking(caption, sentence):
    assert sentence_case(caption) == sentence == sentence_case(sentence)


def test_a_part_of_a_name_is_no_name():
    captions = [
        'A shop called "And So To Bed" in a street.',
        "A sign that says And So To bed.",
        "A view of the Golden Gate Bridge in fog.",
        "Golden Gate Bridge at night.",
        "A square in Paris, France, with a US flag.",
        "A Nike shoe on a step.",
    ]
    assert find_names(captions * 2) == ["France", "Golden Gate Bridge", "Nike", "Paris", "US"]
