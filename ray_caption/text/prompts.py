"""Prompts with `{column}` in them."""

import re
from collections.abc import Mapping, Sequence

from ray_caption.errors import InputError

DEFAULT_PROMPT = "Write a short caption for this photo."
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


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
