"""Whether captions and keywords name a photo's subject, where the references mark one."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean

from ray_caption.metrics.pairing import CaptionedImage
from ray_caption.text.tokens import tokenize

_KEYWORDS_SCORED = 5
# The ending of a plural, and of its singular. Several may fit one word: "cookies" and "berries" look alike.
_SINGULAR_ENDINGS = [
    *((r"(?<!s)s", ""), (r"(s|x|z|ch|sh|o)es", r"\1"), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man")),
    *(("children", "child"), ("people", "person"), ("geese", "goose"), ("teeth", "tooth"), ("feet", "foot")),
    *(("mice", "mouse"), ("oxen", "ox"), ("(cact|fung)i", r"\1us")),
]


def names_subject(text: str, subjects: Iterable[str], *, or_singular: bool = False) -> bool:
    """Whether the text holds the last word of any subject, as a whole token. Synonyms and other forms do not count."""
    wanted = {word for subject in subjects for word in tokenize(subject)[-1:]}
    if or_singular:
        wanted |= {re.sub(f"{plural}$", singular, word) for word in wanted for plural, singular in _SINGULAR_ENDINGS}
    return not wanted.isdisjoint(tokenize(text))


def subject_scores(results: Sequence[CaptionedImage], references: Sequence[CaptionedImage]) -> dict[str, float]:
    """Shares of the images whose references mark a subject. A score that no image counts for is left out."""
    marked = [(result, truth) for result, truth in zip(results, references, strict=True) if truth.subjects]
    hits = {
        "subjects_named": [names_subject(result.captions[0], truth.subjects) for result, truth in marked],
        "new_subjects_named": [
            names_subject(result.captions[0], truth.subjects) for result, truth in marked if truth.new_subject
        ],
    }
    if any(result.keywords is not None for result in results):
        # Keywords are singular. A row without any counts as a miss.
        hits["subjects_in_keywords"] = [
            names_subject(" ".join((result.keywords or [])[:_KEYWORDS_SCORED]), truth.subjects, or_singular=True)
            for result, truth in marked
        ]
    return {name: fmean(each) for name, each in hits.items() if each}
