"""Choosing the object nouns of some captions, from where words stand and with no tagger to download.

In a caption, a noun both opens noun phrases ("a dog") and closes them ("a brown dog in"). Adjectives seldom close
one, and verbs seldom open one.
"""

import array
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from ray_caption.text.tokens import tokenize


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NUMBERS = _words("two three four five six seven")
_DETERMINERS = _NUMBERS | _words("a an the his her its their some several many another each this these those 's")
_PREPOSITIONS = _words(
    "in on at with of by near for from into onto over under through across behind beside against along around "
    "between towards toward past above below underneath atop during among like inside outside"
)
_LINKS = _words("is are was were has have had be been being while that who which as to up down out off next together")
_OTHER_GRAMMAR = _words(
    "and or but it they he she him them himself herself there one other others very not no all both something someone"
)
MODIFIERS = _words(
    "black white red blue green yellow orange brown pink purple gray grey tan gold silver dark light blond blonde "
    "young old older younger little small large big tall long short high medium open curly brightly"
)
# These stand where nouns do, but name an amount or a position, not a thing to be seen.
_NOT_OBJECTS = _words(
    "group couple bunch pair lot lots number set piece pieces variety kind type row line front top side middle back "
    "edge end center bottom left right background foreground distance view picture photo image close area midair "
    "way closeup photograph shot object item backwards"
)
GRAMMAR_WORDS = _DETERMINERS | _PREPOSITIONS | _LINKS | _OTHER_GRAMMAR
_MIN_WORDS = 5


def choose_topic_words(
    captions_by_image: Sequence[Sequence[str]], most: int, nouns: list[str] | None = None
) -> list[str]:
    """Object nouns, those in the most images first. `nouns` saves finding them again."""
    nouns = object_nouns(captions_by_image) if nouns is None else nouns
    if nouns:
        return nouns[:most]
    images = _images_by_word(captions_by_image)
    content = [word for word in images if _is_content(word)]
    return ([word for word in content if images[word] > 1] or content or list(images))[:most]


def object_nouns(captions_by_image: Sequence[Sequence[str]]) -> list[str]:
    """Those in the most images first. Captions in another language, or very few, give the rules nothing to go on."""
    images: Counter[str] = Counter()
    ids = defaultdict[str, int](itertools.count().__next__)
    text = array.array("i", [ids[""]])  # Each word's id, with that of "" around each caption
    for captions in captions_by_image:
        words = [word for caption in captions for word in (*tokenize(caption), "")]
        images.update(set(words) - {""})
        text.extend(map(ids.__getitem__, words))
    uses, opens, closes = _count_places(np.frombuffer(text, np.intc), list(ids))

    repeated = [word for word in _ranked(images) if images[word] > 1 and _is_content(word)]
    nouns = [word for word in repeated if opens[word] >= 0.25 * uses[word] and closes[word] >= 0.35 * uses[word]]
    english = sum(uses[word] for word in _DETERMINERS) >= 0.08 * uses.total()
    return nouns if english and len(nouns) >= _MIN_WORDS else []


def frequent_words(captions_by_image: Sequence[Sequence[str]], most: int) -> list[str]:
    """Words of any class but the grammatical, those in the most images first."""
    ranked = list(_images_by_word(captions_by_image))
    return ([word for word in ranked if word not in GRAMMAR_WORDS - _NUMBERS] or ranked)[:most]


def word_class(word: str, nouns: Collection[str]) -> str:
    """A rough class, as in simNet's Figure 4."""
    if word in nouns:
        return "object"
    if word in MODIFIERS or word in _NUMBERS:
        return "attribute"
    if word in _PREPOSITIONS or _looks_like_verb(word):
        return "relation"
    return "grammar" if word in GRAMMAR_WORDS else "other"


def _images_by_word(captions_by_image: Sequence[Sequence[str]]) -> dict[str, int]:
    return _ranked(Counter(word for texts in captions_by_image for word in set(tokenize(" ".join(texts)))))


def _ranked(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))


def _is_content(word: str) -> bool:
    return not (word in GRAMMAR_WORDS or word in MODIFIERS or word in _NOT_OBJECTS or word.isdigit())


def _count_places(text: NDArray[np.intc], words: Sequence[str]) -> list[Counter[str]]:
    """How often each word is used, opens a noun phrase, and closes one. `text` has their places in `words`."""

    def which(test: Callable[[str], bool], ids: NDArray[np.intc]) -> NDArray[np.bool_]:
        return np.array(list(map(test, words)), np.bool_)[ids]

    before, ids, after = text[:-2], text[1:-1], text[2:]
    is_verb, closing = which(_looks_like_verb, ids), which(_closes_phrase, after)
    opening = which(lambda word: word in _DETERMINERS or word in _PREPOSITIONS, before)
    opening |= which(lambda word: word == "" or word in MODIFIERS, before) & ~is_verb  # Not "in red running"
    # "a smiling girl" and "a girl smiling" must not add up to a noun.
    opening, closing = opening & (closing | ~is_verb), closing & (opening | ~is_verb)
    counts = (np.bincount(some, minlength=len(words)).tolist() for some in (ids, ids[opening], ids[closing]))
    return [Counter({word: count for word, count in zip(words, each, strict=True) if word}) for each in counts]


def _closes_phrase(after: str) -> bool:
    return after in ("", "and", "'s") or after in _PREPOSITIONS or after in _LINKS or _looks_like_verb(after)


def _looks_like_verb(word: str) -> bool:
    return len(word) > 4 and word.endswith(("ing", "ed"))
