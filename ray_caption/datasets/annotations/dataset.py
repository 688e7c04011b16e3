"""What every reader of annotations returns."""

import re
import reprlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_caption.config.settings import SPLIT_NAMES
from ray_caption.errors import InputError

MAX_CAPTION_CHARACTERS = 100_000
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class AnnotatedImage:
    """An image as its annotations name it. Its photo has not been looked for yet."""

    id: str
    file: str
    """The photo's name, perhaps with folders before it; or its `uri`, when it lies in a container."""
    split: str | None = None
    captions: list[str] = field(default_factory=list)
    subjects: tuple[str, ...] = ()
    """What its captions say that it is of, where the annotations mark that."""
    new_subject: bool = False
    """Whether the annotations say that no training photo has this subject."""
    export_mark: str | None = None
    """If its row was exported from an output: the run or the model that the row names."""


@dataclass
class Dataset:
    """What every reader of annotations returns."""

    name: str
    """Set before each id in a corpus. It comes from the content, so moving the files changes no id."""
    path: str
    images: list[AnnotatedImage]
    uncaptioned: int = 0
    """The images that were left out for having no caption."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Other things that the annotations themselves rule out, by cause."""


class Columns(NamedTuple):
    """The names that the user gave, for a table whose own are unusual."""

    image: str | None = None
    caption: str | None = None
    prefers_generated: bool = False
    """In a table that `export --join` wrote, the captions are those that it added, and not the table's own."""


def id_text(value: Any) -> str:
    """One spelling for 42, 42.0 and "42"."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError(f"{reprlib.repr(value)} is not an image id")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else _whole(str(value).strip())


def caption_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{reprlib.repr(value)} is not a caption")
    if len(value) > MAX_CAPTION_CHARACTERS:
        raise TypeError(f"a caption has {len(value):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}")
    return _whole(value)


def _whole(text: str) -> str:
    """JSON can spell half of a character, which no file can hold."""
    if not text.isascii() and _HALF_CHARACTER.search(text):
        raise TypeError(f"{reprlib.repr(text)} holds half of a character, such as a cut emoji")
    return text


def split_name(value: Any, where: str) -> str | None:
    name = "" if value is None else str(value).strip().lower()
    if name and name not in SPLIT_NAMES:
        raise InputError(f"{where} has the split {value!r}; use train, val or test.")
    return SPLIT_NAMES.get(name)
