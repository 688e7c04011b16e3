"""Slots: two tokens that stand for an image's name in a caption, so that a decoder can write one it never learned."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from ray_caption.text.inflection import indefinite_article
from ray_caption.text.tokens import tokenize
from ray_caption.text.topic_words import MODIFIERS

SLOTS = SINGULAR_SLOT, PLURAL_SLOT = ("<name>", "<names>")
"""No caption has these, as the tokenizer drops angle brackets."""

_ARTICLES = ("a", "an")
_ADJECTIVES = "pale bright colorful shiny fluffy shaggy striped plaid wooden metal plastic leather fresh empty"
_DESCRIBING = MODIFIERS | {"and", "very", *_ADJECTIVES.split()}
_MAX_NAME_WORDS = 3


class Noun(Protocol):
    """A name, with what its spelling needs."""

    @property
    def name(self) -> str: ...

    @property
    def plural(self) -> str: ...

    @property
    def form(self) -> str:
        """`count` as in "a frog", `mass` as in "broccoli", or `plural` as in "jeans"."""


def common_phrases(captions_by_image: Iterable[Sequence[str]], nouns: Iterable[Noun], min_images: int) -> set[str]:
    """Those of the names, and of their endings, that the captions of so many images use in either number."""
    singular_of = {}
    for noun in nouns:
        for singular, plural in zip(_endings(noun.name), _endings(noun.plural), strict=False):
            singular_of[singular] = singular_of[plural] = " ".join(singular)
    images: Counter[str] = Counter()
    for captions in captions_by_image:
        words = tokenize(" ".join(captions))
        lengths = range(1, _MAX_NAME_WORDS + 1)
        phrases = {phrase for n in lengths for phrase in zip(*(words[i:] for i in range(n)), strict=False)}
        images.update({singular_of[phrase] for phrase in phrases & singular_of.keys()})
    return {phrase for phrase, count in images.items() if count >= min_images}


def is_common(noun: Noun, common: Collection[str]) -> bool:
    return " ".join(tokenize(noun.name)) in common


def put_slots(words: Sequence[str], noun: Noun, common: Collection[str]) -> list[str]:
    """A training caption, with a slot wherever it has the name. It needs no marks of its subject.

    The name's ending counts too, unless that is common: "shark" is "hammerhead shark", but "chair" is not "deck chair".
    """
    slots: dict[tuple[str, ...], str] = {}
    for singular, plural in zip(_endings(noun.name), _endings(noun.plural), strict=False):
        if " ".join(singular) not in common:
            slots |= {plural: PLURAL_SLOT, singular: PLURAL_SLOT if noun.form == "plural" else SINGULAR_SLOT}
    marked = list(words)
    for phrase, slot in slots.items():  # The longest come first.
        for start in range(len(marked)):
            if tuple(marked[start : start + len(phrase)]) == phrase:
                marked[start : start + len(phrase)] = [slot]
    # The decoder cannot hear a name's first sound, so it always writes "a".
    return ["a" if word == "an" and after in SLOTS else word for word, after in zip(marked, [*marked[1:], ""])]  # noqa: B905


def fill_slots(words: Sequence[str], noun: Noun) -> list[str]:
    """The caption with the name in place of each slot, and the article made to fit it."""
    filled = ["a"] if len(words) == 1 and words[0] in SLOTS else []
    for word in words:
        if word not in SLOTS:
            filled.append(word)
            continue
        text = noun.plural if word == PLURAL_SLOT else noun.name
        if filled[-1:] == tokenize(text)[:1]:  # Not "a red red panda"
            filled.pop()
        article = _article_of_next_noun(filled)
        if article is not None and noun.form != "count":
            del filled[article]
        elif article is not None:
            text = noun.name
            filled[article] = indefinite_article([*filled, text][article + 1])
        filled.append(text)
    return filled


def _article_of_next_noun(words: Sequence[str]) -> int | None:
    """The place of the "a" in "on a black and white", but not in "a man wearing" or "an orange and"."""
    if words and words[-1] == "and":
        return None
    for place in reversed(range(len(words))):
        if words[place] not in _DESCRIBING:
            return place if words[place] in _ARTICLES else None
    return None


def _endings(name: str) -> list[tuple[str, ...]]:
    words = tuple(tokenize(name))
    return [words[start:] for start in range(len(words))]
