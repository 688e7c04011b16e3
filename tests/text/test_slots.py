from types import SimpleNamespace

import pytest

from ray_caption.text.slots import common_phrases, fill_slots, put_slots


def noun(name, plural=None, form="count"):
    return SimpleNamespace(name=name, plural=plural or f"{name}s", form=form)


SHARK, CHAIR, OWL, PANDA = map(noun, ["hammerhead shark", "deck chair", "owl", "red panda"])
JEANS, SUSHI = noun("jeans", "jeans", "plural"), noun("sushi", "sushi", "mass")


@pytest.mark.parametrize(
    ("caption", "name", "expected"),
    [
        ("a hammerhead shark turns", SHARK, "a <name> turns"),
        ("two sharks and a shark", SHARK, "two <names> and a <name>"),
        ("an owl and an apple", OWL, "a <name> and an apple"),
        ("a chair beside a deck chair", CHAIR, "a chair beside a <name>"),
        ("a pair of jeans", JEANS, "a pair of <names>"),
        ("a plate of sushi", SUSHI, "a plate of <name>"),
        ("a bowl on a table", OWL, "a bowl on a table"),
        ("a chair", noun("chair"), "a chair"),
    ],
)
def test_an_uncommon_name_becomes_a_slot(caption, name, expected):
    assert put_slots(caption.split(), name, {"chair"}) == expected.split()


@pytest.mark.parametrize(
    ("caption", "name", "expected"),
    [
        ("a <name> on a branch", OWL, "an owl on a branch"),
        ("an old <name>", SHARK, "an old hammerhead shark"),
        ("an <name>", noun("ukulele"), "a ukulele"),
        ("a row of <names>", CHAIR, "a row of deck chairs"),
        ("a <names> flies", OWL, "an owl flies"),
        ("a <name> on a plate", SUSHI, "sushi on a plate"),
        ("a man in a <name>", JEANS, "a man in jeans"),
        ("a red <name> in a tree", PANDA, "a red panda in a tree"),
        ("a green and yellow striped <names>", JEANS, "green and yellow striped jeans"),
        ("a plate with a fresh <name>", SUSHI, "a plate with fresh sushi"),
        ("a brown <names> flies", OWL, "a brown owl flies"),
        ("a man wearing blue <names>", JEANS, "a man wearing blue jeans"),
        ("an orange and <name>", SUSHI, "an orange and sushi"),
        ("<name>", noun("invoice"), "an invoice"),
    ],
)
def test_a_slot_is_spelled_with_the_right_article_and_number(caption, name, expected):
    assert " ".join(fill_slots(caption.split(), name)) == expected


def test_a_phrase_is_common_by_the_images_that_have_it_in_either_number():
    captions = [["A deck chair.", "An owl, an owl, an owl"], ["Two deck chairs"], ["a chair"], ["a shark"]]
    assert common_phrases(captions, [SHARK, CHAIR, OWL], min_images=2) == {"chair", "deck chair"}
