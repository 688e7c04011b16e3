"""Word vectors from a GloVe or word2vec text file, which may be gigabytes long."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ray_caption.errors import InputError
from ray_caption.storage.text_files import open_lines


def read_word_vectors(path: str, words: Collection[str], width: int) -> dict[str, NDArray[np.float32]]:
    """The vectors of those words that the file has. A word in another letter case serves if there is no better."""
    wanted, checked = set(words), False
    exact, other = dict[str, NDArray[np.float32]](), dict[str, NDArray[np.float32]]()
    with open_lines(path) as lines:
        for number, line in enumerate(lines, 1):
            word, *rest = line.split(maxsplit=1) or [""]
            if not word or (checked and word.lower() not in wanted):
                continue
            values = "".join(rest).split()
            if not checked and word.isdecimal() and len(values) == 1 and values[0].isdecimal():
                continue  # word2vec's header
            if checked and len(values) > width and not _is_number(values[0]):
                continue  # GloVe has a few words with spaces, such as "at name@domain.com".
            vector, checked = _parse(values, width, f"{path}, line {number},"), True
            (exact if word in wanted else other).setdefault(word.lower(), vector)
    found = {word: vector for word, vector in (other | exact).items() if word in wanted}
    if found:
        return found
    raise InputError(f"{path} has a vector for none of the vocabulary's words.")


def _parse(values: list[str], width: int, where: str) -> NDArray[np.float32]:
    if not values or not all(map(_is_number, values)):
        raise InputError(f"{where} is not a word followed by numbers, with spaces between.")
    if len(values) != width:
        raise InputError(f"{where} has {len(values)} numbers, and model.embedding_size is {width}. They must agree.")
    return np.array(values, np.float32)


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False
