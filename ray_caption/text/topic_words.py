"""Choosing the object nouns of some captions, from where words stand and with no tagger to download.

In a caption, a noun both opens noun phrases ("a dog") and closes them ("a brown dog in"). Adjectives seldom close
one, and verbs seldom open one.
"""

from collections import Counter
from collections.abc import Collection, Sequence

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
    uses: Counter[str] = Counter()
    opens: Counter[str] = Counter()
    closes: Counter[str] = Counter()
    for captions in captions_by_image:
        sentences = [tokenize(caption) for caption in captions]
        images.update({word for sentence in sentences for word in sentence})
        for sentence in sentences:
            for before, word, after in zip(["", *sentence], sentence, [*sentence[1:], ""], strict=False):
                uses[word] += 1
                opening, closing = _opens_phrase(before, word), _closes_phrase(after)
                if _looks_like_verb(word):  # "a smiling girl" and "a girl smiling" must not add up to a noun.
                    opening = closing = opening and closing
                opens[word] += opening
                closes[word] += closing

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


def _opens_phrase(before: str, word: str) -> bool:
    if _looks_like_verb(word):  # "a building", but not "in red running"
        return before in _DETERMINERS or before in _PREPOSITIONS
    return before == "" or before in _DETERMINERS or before in _PREPOSITIONS or before in MODIFIERS


def _closes_phrase(after: str) -> bool:
    return after in ("", "and", "'s") or after in _PREPOSITIONS or after in _LINKS or _looks_like_verb(after)


def _looks_like_verb(word: str) -> bool:
    return len(word) > 4 and word.endswith(("ing", "ed"))
