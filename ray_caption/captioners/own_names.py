"""Lists of names that need the text encoder: a user's own, and ours for another backbone."""

from ray_caption.artifacts.backbone_files import BackboneSpec
from ray_caption.artifacts.name_list import (
    BUNDLED_NAMES,
    SCORING_FILE,
    TABLE_FILE,
    NameList,
    Scoring,
    bundled_names,
    parse_table,
)
from ray_caption.captioners.encoding.text_encoder import TextEncoder
from ray_caption.errors import InputError
from ray_caption.storage import files
from ray_caption.storage.text_files import read_lines, read_text

_QUOTED_CHARACTERS = 40


def load_own_names(path: str, backbone: BackboneSpec, only: bool = False, base: NameList | None = None) -> NameList:
    """The names in a file, beside those of `base`, which is the bundled list unless a model brings its own."""
    names = read_names(path)
    encoder = TextEncoder(backbone)
    base = base or bundled_names(backbone)
    if base is None:
        raise InputError(
            f"This model has no list of names for those in {path} to compete with, and the bundled one does not fit "
            f"its backbone, {backbone.name}. Make one with `python -m ray_caption.names`, or use siglip-fast."
        )
    texts = [base.own_row(name).text for name in names]
    for (name, line), tokens in zip(names.items(), encoder.count_tokens(texts), strict=True):
        if tokens > encoder.max_tokens:
            raise InputError(
                f"{path}, line {line}: {name[:_QUOTED_CHARACTERS]!r}... is too long: it makes {tokens} tokens, and the "
                f"text encoder reads {encoder.max_tokens}. Shorten it, and put each name on a line of its own."
            )
    return base.with_own(list(names), encoder.encode(texts), only)


def read_names(path: str) -> dict[str, int]:
    """Each name with its line's number. Of names that differ only in capitals or spaces, the first stays."""
    resolved = files.resolve(path)
    if files.stat(resolved) is None:
        raise InputError(f"There is no file {path}. `names` takes a text file with one name on each line.")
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


def names_for(backbone: BackboneSpec) -> NameList:
    """Our names for any backbone with a text encoder. For another than the bundled one, encoding them takes minutes."""
    table, scoring = str(BUNDLED_NAMES / TABLE_FILE), Scoring.load(str(BUNDLED_NAMES / SCORING_FILE))
    return bundled_names(backbone) or build_names(backbone, table, scoring)


def build_names(backbone: BackboneSpec, table: str, scoring: Scoring) -> NameList:
    encoder, rows = TextEncoder(backbone), parse_table(read_text(table), table)
    return NameList.of(backbone.sha256, rows, encoder.encode([row.text for row in rows]), scoring)
