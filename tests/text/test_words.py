from collections import Counter

import pytest

from ray_caption.datasets.annotations import read_datasets
from ray_caption.text.tokens import detokenize, tokenize, without_framing
from ray_caption.text.topic_words import choose_topic_words, object_nouns
from ray_caption.text.vocabulary import END, UNKNOWN, Vocabulary


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A dog's T-shirt, isn't it?", "a dog 's t-shirt is n't it"),
        ("the dog 's 2.5 o'clock walk .", "the dog 's 2.5 o'clock walk"),
        ("L’été à Besançon", "l'été à besançon"),
        ("Ein gro\u00dfer Ba\u0308r", "ein großer bär"),
        ("Собака бежит", "собака бежит"),
        ("कुत्ता दौड़ता है", "कुत्ता दौड़ता है"),
        ("one\r\ntwo\u2028three ||| <end>", "one two three end"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()
    assert tokenize(detokenize(tokens.split())) == tokens.split()


def test_the_vocabulary_keeps_frequent_words():
    vocabulary = Vocabulary.from_counts(Counter(tokenize("A dog's ball. a DOG's a cat")), min_count=2)
    assert vocabulary.words == ["a", "'s", "dog"]
    assert vocabulary.ids(["cat"]) == [UNKNOWN]
    assert vocabulary.text([*vocabulary.ids(tokenize("A dog's")), END]) == "a dog's"


def test_topic_words_are_objects():
    captions = [
        ["A group of young girls in white dresses is standing near a building", "A wooden boat floats on the lake"],
        ["A smiling man in white is on a horse", "Two girls are standing on a wooden boat"],
        ["A young man rides past a building", "A group of girls smiling at a white horse"],
        ["A horse is standing in front of a lake", "A boat floats in front of the man"],
        ["A man in a boat", "A child rides in the boat"],
    ]
    assert set(choose_topic_words(captions, 50)) == {"girls", "building", "boat", "lake", "man", "horse"}
    assert choose_topic_words(captions, 2) == ["boat", "man"]


def test_captions_in_another_language_still_get_topics():
    assert "hund" in choose_topic_words([["Ein Hund rennt"], ["Der Hund schläft"]], 5)


def test_no_word_of_another_language_is_taken_for_a_noun():
    captions = [[f"Ein {noun} in einem Park an der {noun}wiese"] for noun in ["Hund", "Kind", "Mann"] * 2]
    assert "einem" in choose_topic_words(captions, 50) and object_nouns(captions) == []


@pytest.mark.parametrize("images", [36, 6000])
def test_topic_words_of_real_captions(real_data, images):
    (dataset,) = read_datasets(str(real_data / "flickr8k"))
    training = [image.captions for image in dataset.images if image.split == "train"]
    words = set(choose_topic_words(training[:: len(training) // images], 400))
    assert {"dog", "man", "girl", "water", "shirt"} <= words
    assert not words & {"white", "young", "group", "front", "running", "runs", "wearing", "is", "two", "wooden"}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A close-up of a frog.", "a frog"),
        ("This is a picture of two cats", "two cats"),
        ("a black and white photo of a train", "a black and white photo of a train"),
        ("a man takes a photo of a dog", "a man takes a photo of a dog"),
        ("a close up of", "a close up of"),
    ],
)
def test_only_an_opening_that_says_nothing_is_framing(caption, expected):
    assert without_framing(tokenize(caption)) == expected.split()
