"""A user's own names, from the file of `caption --names`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ray_caption.artifacts.backbone_files import BackboneSpec
from ray_caption.artifacts.name_list import Name, NameList, bundled_names
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.text_files import read_lines

_QUOTED_CHARACTERS = 40


def load_own_names(path: str, backbone: BackboneSpec, only: bool = False, base: NameList | None = None) -> NameList:
    """The names in a file, beside those of `base`, which is the bundled list unless a model brings its own."""
    names = _read_names(path)
    encoder = TextEncoder(backbone)
    base = base or bundled_names(backbone)
    if base is None:
        raise InputError(
            f"This model has no list of names for those in {path} to compete with, and the bundled one does not fit "
            f"its backbone, {backbone.name}. Make one with `python -m ray_caption.names`, or use siglip-fast."
        )
    rows = [base.own_row(name) for name in names]
    for row in rows:
        if (excess := max(encoder.count_tokens(row.texts())) - encoder.max_tokens) > 0:
            raise InputError(
                f"{path}, line {names[row.name]}: {row.name[:_QUOTED_CHARACTERS]!r}... is too long for the text "
                f"encoder, by about {excess} words. Shorten it, and put each name on a line of its own."
            )
    return base.with_own(list(names), encode_rows(rows, encoder), only)


def encode_rows(rows: Sequence[Name], encoder: TextEncoder) -> NDArray[np.float32]:
    """For each row, the mean of its texts' vectors."""
    texts = [row.texts() for row in rows]
    vectors = encoder.encode([text for each in texts for text in each])
    counts = np.array([len(each) for each in texts])
    return np.add.reduceat(vectors, counts.cumsum() - counts) / counts[:, None].astype(np.float32)


def _read_names(path: str) -> dict[str, int]:
    """Each name with its line's number. Of names that differ only in capitals or spaces, the first stays."""
    resolved = files.resolve(path)
    if files.stat(resolved) is None:
        raise InputError(f"There is no file {path}. --names takes a text file with one name on each line.")
    found: dict[str, tuple[str, int]] = {}
    for number, line in enumerate(read_lines(resolved), start=1):
        name = " ".join(line.split())
        if name and not (name.isprintable() and any(map(str.isalnum, name))):
            raise InputError(
                f"{path}, line {number}: {name[:_QUOTED_CHARACTERS]!r} is not a name. "
                "A name has a letter or a digit, and no control characters."
            )
        if name:
            found.setdefault(name.lower(), (name, number))
    if not found:
        raise InputError(f"{path} has no names. Write one on each line, such as: monarch butterfly")
    return dict(found.values())
