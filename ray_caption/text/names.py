"""Names that keep their capitals, such as brands. A model learns lower-case words, and gets its capitals from here."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ray_caption.text.topic_words import GRAMMAR_WORDS

_WORD = re.compile(r"[^\W_]+")
_SENTENCE_END = re.compile(r"[.!?:]\s")
_PAUSE = re.compile(r"""[,;()\[\]"\u201c\u201d]|\s[-\u2013\u2014]\s""")
_MAX_NAME_WORDS = 6
_MIN_SHARE = 0.8
"""Of a phrase's uses, those with its capitals. Crowd workers write "Frisbee" about every third time."""
_MIN_USES = 2


class NameSpeller:
    """Gives a lower-case caption the capitals of the names in it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._spellings = {name.lower(): name for name in names}
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, longest_first))})\b") if names else None

    def __call__(self, caption: str) -> str:
        return self._pattern.sub(lambda match: self._spellings[match[0]], caption) if self._pattern else caption


def find_names(captions: Sequence[str]) -> list[str]:
    """The words and phrases that the captions nearly always spell with capitals, such as "Red Bull" but not "red"."""
    candidates = _whole_names(list(filter(_has_inner_capital, captions)))
    if not candidates:
        return []
    first_words = {phrase.partition(" ")[0] for phrase in candidates}
    captions = [text for text in captions if not first_words.isdisjoint(map(str.lower, _WORD.findall(text)))]
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for words in (_WORD.findall(sentence) for caption in captions for sentence in _sentences(caption)):
        for start, word in enumerate(words):
            if word.lower() not in first_words or (start == 0 and not _has_inner_capital(word)):
                continue
            for phrase in _phrases_from(words, start):
                if phrase.lower() in candidates:
                    spellings[phrase.lower()][phrase] += 1
    names = []
    for uses in spellings.values():
        ((spelling, count),) = uses.most_common(1)
        if all(map(_has_capital, spelling.split())) and count >= max(_MIN_USES, _MIN_SHARE * uses.total()):
            names.append(spelling)
    return sorted(names)


def _sentences(caption: str) -> Iterator[str]:
    """One in capitals or in title case says nothing about names, and is left out."""
    for sentence in _SENTENCE_END.split(caption):
        if any(word.islower() for word in _WORD.findall(sentence)):
            yield sentence


def _whole_names(captions: Sequence[str]) -> set[str]:
    """In lower case, the runs of capitalised words. A mere part of one, such as "Gate Bridge", is no name."""
    sure, after_first_word = set[str](), set[str]()
    for sentence in (sentence for caption in captions for sentence in _sentences(caption)):
        for number, clause in enumerate(map(_WORD.findall, _PAUSE.split(sentence))):
            groups = [list(group) for _, group in itertools.groupby(clause, _has_capital)]
            # Any sentence begins with a capital, so its first word may or may not be part of a name.
            if number == 0 and groups and not _has_inner_capital(groups[0][0]):
                opening = groups.pop(0)
                if _may_be_name(opening[1:]):
                    after_first_word.add(" ".join(opening).lower())
            sure.update(" ".join(run).lower() for run in groups if _may_be_name(run))
    return sure | {opening.partition(" ")[2] for opening in after_first_word - sure}


def _may_be_name(run: Sequence[str]) -> bool:
    """One that ends in a word such as "To" or "The" has been cut short. "US" and the "A" of a vitamin are whole."""
    if not (0 < len(run) <= _MAX_NAME_WORDS and _has_capital(run[0])):
        return False
    last = run[-1]
    return last.lower() not in GRAMMAR_WORDS or (last.isupper() and len("".join(run)) > 1)


def _phrases_from(words: Sequence[str], start: int) -> list[str]:
    return [" ".join(words[start:end]) for end in range(start + 1, min(len(words), start + _MAX_NAME_WORDS) + 1)]


def _has_capital(word: str) -> bool:
    return word != word.lower()


def _has_inner_capital(word: str) -> bool:
    return _has_capital(word[1:])
