"""Prompts with `{column}` in them, and the tidying of a large model's replies."""

import re
from collections.abc import Mapping, Sequence

from ray_caption.errors import InputError
from ray_caption.text.tokens import SENTENCE_END, sentence_case

DEFAULT_PROMPT = "Write a short caption for this photo."
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_LEAD_IN = re.compile(
    r"(in )?(this|the) (image|photo|picture),? (we can see|i can see|there (is|are)|shows|depicts) |caption: ",
    re.IGNORECASE,
)
# The full stop of "St. Louis", "J. Smith" or "U.S. flag" ends no sentence.
_ABBREVIATION = re.compile(r"\b([A-Z]|St|Mt|Mrs?|Ms|Dr|No|vs)$")


def prompt_columns(prompt: str) -> list[str]:
    return list(filter(None, _FIELD.findall(prompt)))


def check_prompt(prompt: str, columns: Sequence[str]) -> None:
    for name in prompt_columns(prompt):
        if name not in columns:
            has = f"It has {', '.join(columns)}." if columns else "Only a list has columns."
            raise InputError(
                f"The prompt asks for {{{name}}}, and the input has no such column. {has} "
                "For a brace in the text, write it twice."
            )


def fill_prompt(prompt: str, row: Mapping[str, object]) -> str:
    """In one pass, so that braces in a value stay text. A null is empty."""

    def value(field: re.Match[str]) -> str:
        if field[1] is None:
            return field[0][0]
        return "" if row[field[1]] is None else str(row[field[1]])

    return _FIELD.sub(value, prompt)


def whole_sentences(text: str) -> str:
    return text[: max(_sentence_ends(text), default=0)].strip()


def plain_sentence(reply: str) -> str:
    """The first sentence, without the quotes or the "In this image we can see" that models put around a caption."""
    text = " ".join(reply.split())
    if text.startswith('"') and text.endswith('"') and text.count('"') == 2:
        text = text[1:-1]
    lead_in = _LEAD_IN.match(text)
    text = text[lead_in.end() :] if lead_in else text
    return sentence_case(text[: min(_sentence_ends(text), default=len(text))])


def _sentence_ends(text: str) -> list[int]:
    return [end.end() for end in SENTENCE_END.finditer(text) if not _ABBREVIATION.search(text, 0, end.start())]
