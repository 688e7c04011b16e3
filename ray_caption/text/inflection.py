"""English articles and regular plurals, for names. Irregular plurals are in the table of bundled names.

The `inflect` library is not used: on that table it writes "a SUV", "an UML diagram", "murs" and "burritoes".
"""

import re
import unicodedata

_SPELLED_OUT = re.compile(r"(?!(SIM|RAM|ROM|LAN)\b)([A-Z]{1,3}(?![A-Za-z])|[B-DF-HJ-NP-TV-XZ]{3})|[a-z][-\d]")
_LETTERS_WITH_AN = "aefhilmnorsx"
_VOWEL_SOUND = re.compile(
    r"hour|heir|honest|honou?r|8|1[18](?!\d)"
    r"|(?!eu|ewe|one\b|once|ouija|u[bfklrstv][aeiou]|ukr|uni(?![dmn]))[aeiou]"
)


def indefinite_article(name: str) -> str:
    """As in "an hourglass", "a ukulele" and "an SUV"."""
    plain = unicodedata.normalize("NFKD", name)  # An accent becomes a character of its own.
    if _SPELLED_OUT.match(plain):
        return "an" if plain[0].lower() in _LETTERS_WITH_AN else "a"
    return "an" if _VOWEL_SOUND.match(plain.lower()) else "a"


def regular_plural(name: str) -> str:
    if re.search(r"(s|x|z|ch|sh)$", name):
        return f"{name}es"
    if re.search(r"[b-df-hj-np-tv-z]y$", name):
        return f"{name[:-1]}ies"
    return f"{name}s"
